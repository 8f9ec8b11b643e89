"""Each rank takes a seeded random route of its own through the units, in random set-ups."""

import collections
import dataclasses
import random

import pytest
import torch
import torch.distributed as dist
from meshes import mesh_of
from oracle import FP32_ROUNDING, Descent, Twins, added, assert_same, batch, score, shard_of
from ranks import on_ranks, run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import MIXED, mlp

import fsdpc

BLOCKS = 4


class Routed(nn.Module):
    """A route is a list of (blocks, how they are checkpointed). Block 1 has a unit inside it."""

    UNITS = ("blocks.1.2", *(f"blocks.{i}" for i in range(BLOCKS)))

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.blocks = nn.ModuleList(mlp(hidden=5 + i) for i in range(BLOCKS))

    def run(self, x, numbers):
        for number in numbers:
            x = x + self.blocks[number](x)
        return x

    def forward(self, x, route):
        x = self.stem(x)
        for numbers, reentrant in route:
            if reentrant is None or not torch.is_grad_enabled():
                x = self.run(x, numbers)
            else:
                x = checkpoint(self.run, x, numbers, use_reentrant=reentrant)
        return self.head(x)


class Pair(nn.Module):
    """Two models, unless this is sharded too. A batch may have no use for the first."""

    def __init__(self):
        super().__init__()
        self.tower, self.main = Routed(), Routed()

    def forward(self, x, routes):
        return self.main(x if routes[0] is None else x + self.tower(x, routes[0]), routes[1])


PLAIN = [[([number], None) for number in range(BLOCKS)]] * 2


def random_route(dice, repeats):
    numbers = [n for n in range(BLOCKS) for _ in range(dice.choice([0, 1, 1, 1, 1 + repeats]))]
    if dice.random() < 0.3:
        dice.shuffle(numbers)
    route = []
    while numbers:
        cut = dice.randint(1, 2)
        route.append((numbers[:cut], dice.choice([None, None, False, True])))
        numbers = numbers[cut:]
    return route


@dataclasses.dataclass
class Setup:
    mixed: bool
    one_root: bool
    replicas: int
    partial: bool  # microbatches reduce among the shards, and only the last over the replicas
    hooks: bool

    def routes(self, dice):
        # Several uses of a weight add in bf16 on the oracle, and in fp32 here.
        tower, main = (random_route(dice, repeats=not self.mixed) for _ in range(2))
        return [tower if dice.random() < 0.6 else None, main]


def build(dice, rank, world):
    replicas = dice.choice([count for count in (1, 1, 2, world) if world % count == 0])
    flags = [dice.random() < 0.5 for _ in range(4)]
    setup = Setup(flags[0], flags[1], replicas, flags[2] and replicas > 1, flags[3])
    shards = world // replicas
    options = {"mesh": mesh_of(r=replicas, s=shards) if replicas > 1 else mesh_of(s=world)}
    if setup.mixed:
        options["mp_policy"] = MIXED
    if dice.random() < 0.15:
        options["offload_policy"] = fsdpc.CPUOffloadPolicy(pin_memory=False)
    frozen = dice.randrange(2 * BLOCKS)

    def pair():
        model = Pair()
        if frozen < BLOCKS:
            model.main.blocks[frozen].requires_grad_(False)
        return model

    twins = Twins(pair, rank, world)
    for name in "tower", "main":
        for unit in (*(f"{name}.{unit}" for unit in Routed.UNITS), name):
            reshard = dice.choice([None, None, True, False, *[2] * (shards == 4)])
            twins.shard(unit, reshard_after_forward=reshard, **options)
    if setup.one_root:
        twins.shard("", **options)
    blocks = list(twins.model.main.blocks)
    if dice.random() < 0.3:
        for i, block in enumerate(blocks):
            block.set_modules_to_forward_prefetch(blocks[i + 1 : i + 3])
            block.set_modules_to_backward_prefetch(blocks[max(i - 2, 0) : i])
    return twins, setup


def expected_gradients(twins, work, step):
    totals = dict.fromkeys(twins.shards)
    for rank, microbatches in enumerate(work):
        for i, routes in enumerate(microbatches):
            replica = twins.oracle.replica(rank)
            score(replica(batch(rank, 10 * step + i), routes)).backward()
            for name, p in replica.named_parameters():
                totals[name] = added(totals[name], None if p.grad is None else p.grad.double())
    return {name: None if g is None else (g / len(work)).float() for name, g in totals.items()}


def train(twins, setup, work, step):
    model, mine = twins.model, work[twins.rank]
    for i, routes in enumerate(mine):
        for root in model.tower, model.main, *[model] * setup.one_root:
            setter = "set_requires_all_reduce" if setup.partial else "set_requires_gradient_sync"
            getattr(root, setter)(i == len(mine) - 1)
        loss = score(model(batch(twins.rank, 10 * step + i), routes))
        if setup.one_root and len(set(map(len, work))) == 1:
            dist.barrier()
        if i == 0:
            model.zero_grad()  # by now, another rank may be in its last backward
        loss.backward()
    dist.barrier()
    found = []
    for name, whole in expected_gradients(twins, work, step).items():
        shard = twins.shards[name]
        twins.oracle.model.get_parameter(name).grad = whole
        assert (shard.grad is None) == (whole is None), f"{name} in step {step}"
        if whole is not None:
            mesh, got = shard.device_mesh, shard.grad.to_local()
            want = shard_of(whole, mesh.get_local_rank("s"), mesh["s"].size()).to(got.device)
            error = (got - want).abs()
            assert (error <= 2 * FP32_ROUNDING * whole.abs().max().item()).all(), (name, step)
            found.append(got.to("cpu", copy=True))
            got.copy_(want)  # so that the weights stay the oracle's, bit for bit
    return found


def evaluate(twins, work):
    with fsdpc.join(twins.model), torch.no_grad():
        for i, routes in enumerate(work[twins.rank][1:]):
            x = batch(twins.rank, i)
            assert_same(twins.model(x, routes), twins.oracle.replica(twins.rank)(x, routes))
    dist.barrier()


def run(rank, world, seed):
    dice = random.Random(seed)
    twins, setup = build(dice, rank, world)
    runs, found = collections.Counter(), []
    for name, shard in twins.shards.items() if setup.hooks else ():
        if shard.requires_grad:
            shard.register_post_accumulate_grad_hook(lambda _, name=name: runs.update([name]))
    # Across hosts, it takes a few plain steps until the ranks follow a schedule.
    kinds = dice.choice(["uupppppuuj", "pppppupujpu"])
    for step, kind in enumerate(kinds):
        counts = dice.choice([[1], [1], [2], [1, 2, 3]] if kind == "u" else [[1, 2, 3]])
        work = [[setup.routes(dice) for _ in range(dice.choice(counts))] for _ in range(world)]
        if kind == "j":
            evaluate(twins, work)
            continue
        runs.clear()
        found += train(twins, setup, [[PLAIN]] * world if kind == "p" else work, step)
        reduced = [name for name, shard in twins.shards.items() if shard.grad is not None]
        assert runs == dict.fromkeys(reduced * setup.hooks, 1), step
        for parameters in twins.shards.values(), twins.oracle.model.parameters():
            Descent(parameters).step()
    return found


@pytest.mark.parametrize("seed", range(12))
@on_ranks(2, 3, 4, pg_timeout=30)
def test_the_gradient_is_the_sum_of_all_ranks_work(rank, world, seed):
    run(rank, world, 100 * world + seed)


@pytest.mark.backends("shm", "shm-overlap")
def test_on_shared_memory_every_run_gives_the_same_bits():
    first, second = (run_ranks(run, 3, 7)[0] for _ in range(2))
    assert_same(first, second)
