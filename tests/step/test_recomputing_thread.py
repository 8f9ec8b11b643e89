"""On a GPU, activations are recomputed on autograd's thread, which numbers its nodes by itself."""

import pytest
import torch
from oracle import Twins, batch, score
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import fsdpc

pytestmark = pytest.mark.backends("double-nccl")

BLOCKS = 6


class Block(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x, losses):
        y = super().forward(x).tanh()
        if losses is None:
            self.side_loss = y.square().mean()
        else:
            losses.append(y.square().mean())
        return y


class Tower(nn.Module):
    def __init__(self, in_list):
        super().__init__()
        self.first, self.in_list = nn.Linear(8, 8), in_list
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.run = lambda function, *args: function(*args)

    def forward(self, x):
        x, losses = self.first(x), [] if self.in_list else None
        for block in self.blocks:
            block.context = x  # a tensor of the caller's thread, kept on the module
        for pair in zip(self.blocks[::2], self.blocks[1::2], strict=True):
            x = self.run(lambda h, a=pair[0], b=pair[1]: b(a(h, losses), losses), x)
        side = losses[:BLOCKS] if self.in_list else [block.side_loss for block in self.blocks]
        return score(x) + sum(side)


def record_nodes(count):
    x = torch.ones(1, requires_grad=True)
    with torch.enable_grad():
        for _ in range(count):
            x.neg()


def set_lead(lead):
    """Make this thread's next node number exceed that of autograd's thread by `lead`."""
    x, theirs = torch.ones(1, requires_grad=True), []
    goal = torch.autograd._get_sequence_nr() + 100
    x.register_hook(lambda _: record_nodes(goal - torch.autograd._get_sequence_nr()))
    x.register_hook(lambda _: theirs.append(torch.autograd._get_sequence_nr()))
    x.neg().backward()
    record_nodes(theirs[0] + lead - torch.autograd._get_sequence_nr())


@pytest.mark.parametrize("in_list", [True, False], ids=["list", "attribute"])
@on_ranks(2)
def test_the_threads_counts_do_not_change_the_collectives(rank, world, in_list):
    twins = Twins(lambda: Tower(in_list), rank, world)
    twins.shard(*(f"blocks.{index}" for index in range(BLOCKS)), "")
    twins.model.run = lambda function, *args: checkpoint(function, *args, use_reentrant=False)
    for lead in *range(-60, 10, 10), 1000:
        set_lead(lead + 3 * rank)
        fsdpc.report(twins.model, reset=True)
        twins.backward(lambda model, rank, index: model(batch(rank, index)))
        units = fsdpc.report(twins.model).units
        assert sum(unit.reductions for unit in units) == BLOCKS + 1, lead
        assert sum(unit.gathers for unit in units) == 2 * BLOCKS + 1, lead
        twins.step()
