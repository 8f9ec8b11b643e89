"""A list of modules as one unit."""

import pytest
import torch
from features import needs_fsdp2_with_partial_lists
from meshes import AllGather, ReduceScatter, assert_trains_like_fsdp2
from oracle import BF16, FP32, FP32_ROUNDING, Twins, assert_same, batch, score, whole_of
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from toys import mlp

import fsdpc


class Decoder(nn.Module):
    def __init__(self, tied=False, recompute=None):
        super().__init__()
        self.embed = nn.Embedding(7, 8)
        self.blocks = nn.ModuleList(mlp() for _ in range(3))
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 7, bias=False)
        self.recompute = recompute
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x, with_head=True):
        x = x + self.embed(x.argmax(-1) % 7)
        for block in self.blocks:
            if self.recompute is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.recompute)
        return self.head(self.norm(x)) if with_head else self.norm(x)


def decoder(library, reshard=None, mixed=False, **options):
    model = Decoder(**options)
    policy = library.MixedPrecisionPolicy(BF16 if mixed else None, FP32)
    last = [model.embed] * options.get("tied", False) + [model.norm, model.head]
    for unit in list(model.blocks[:2]), model.blocks[2], last:
        assert library.fully_shard(unit, mp_policy=policy, reshard_after_forward=reshard) is unit
    return library.fully_shard(model, mp_policy=policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"reshard": False, "mixed": True}, {"tied": True}, {"recompute": False}],
    ids="-".join,
)
@on_ranks(2)
def test_lists_agree_with_fsdp2(rank, world, options):
    model = assert_trains_like_fsdp2(lambda library: decoder(library, **options), rank)
    assert all(type(p) is DTensor for p in model.parameters())


@pytest.mark.slow
@on_ranks(2)
def test_a_list_gathers_and_reduces_once_for_all_of_its_modules(rank, world):
    model = decoder(fsdpc)
    model.blocks[1].set_custom_all_gather(gather := AllGather())
    model.blocks[0].set_custom_reduce_scatter(reduce := ReduceScatter())
    score(model(batch(rank, 0))).backward()
    assert (len(gather.calls), len(reduce.calls)) == (2, 1)


def backward_by_chunks(model, rank, step, keep):
    """A backward for each chunk of the logits, and then one for the rest of the model."""
    hidden = model(batch(rank, step), with_head=False)
    detached = hidden.detach().requires_grad_()
    head, losses = model.head, []
    if keep:
        head.set_reshard_after_forward(False)
        head.set_reshard_after_backward(False)
    for i, chunk in enumerate(detached.chunk(4)):
        if keep:
            head.set_requires_gradient_sync(i == 3, recurse=False)
        losses.append(score(head(chunk)))
        losses[-1].backward()
    if keep:
        head.set_reshard_after_forward(True)
        head.set_reshard_after_backward(True)
        head.reshard()
    hidden.backward(detached.grad)
    return losses


def plain_gradients(world, backward, **options):
    torch.manual_seed(0)
    plain = Decoder(**options)
    for rank in range(world):
        backward(plain, rank)
    return {name: p.grad / world for name, p in plain.named_parameters() if p.grad is not None}


def assert_gradients(model, want):
    got = {name: whole_of(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    assert got.keys() == want.keys()
    for name in want:
        assert_same(got[name], want[name], name, FP32_ROUNDING)
    assert all(type(p) is DTensor for p in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2)
def test_a_head_may_run_once_for_each_chunk_with_a_backward_each(rank, world, tied):
    want = plain_gradients(world, lambda m, r: backward_by_chunks(m, r, 0, False), tied=tied)
    for reshard in None, False:
        torch.manual_seed(0)
        model = decoder(fsdpc, reshard, tied=tied)
        for keep in False, True, True, False:
            backward_by_chunks(model, rank, 0, keep)
            assert_gradients(model, want)
            model.zero_grad()


@needs_fsdp2_with_partial_lists
@on_ranks(2)
def test_a_head_that_is_kept_between_chunks_communicates_no_more_than_in_fsdp2(rank, world):
    counts = []

    def build(library):
        model = decoder(library, mixed=True)
        for module in model.head, model:
            counts.append((AllGather(), ReduceScatter()))
            module.set_custom_all_gather(counts[-1][0])
            module.set_custom_reduce_scatter(counts[-1][1])
        return model

    assert_trains_like_fsdp2(build, rank, lambda *args: backward_by_chunks(*args, keep=True))
    calls = [len(collective.calls) for pair in counts for collective in pair]
    assert all(ours <= theirs for ours, theirs in zip(calls[:4], calls[4:], strict=True)), calls


@on_ranks(2)
def test_the_chunks_backwards_leave_the_models_prefetching_alone(rank, world):
    model, ahead = decoder(fsdpc), []
    model.blocks[0].set_custom_all_gather(gather := AllGather())
    model.blocks[2][1].register_full_backward_hook(lambda *_: ahead.append(len(gather.calls)))
    for step in range(2):
        gather.calls.clear()
        backward_by_chunks(model, rank, step, keep=True)
    assert ahead == [1, 2] and len(gather.calls) == 2


def chunks_in_one_backward(model, rank):
    hidden = model(batch(rank, 0), with_head=False)
    sum(score(model.head(chunk)) for chunk in hidden.chunk(2)).backward()


def without_the_head(model, rank):
    score(model(batch(rank, 0), with_head=False)).backward()


def two_forwards(model, rank):
    (score(model(batch(rank, 0))) + score(model(batch(rank, 1)))).backward()


def whole_forward(model, rank):
    score(model(batch(rank, 0))).backward()


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [None, False, True])
@on_ranks(2)
def test_a_list_may_run_in_part_or_several_times(rank, world, recompute):
    torch.manual_seed(0)
    model = decoder(fsdpc, recompute=recompute)
    for backward in chunks_in_one_backward, without_the_head, two_forwards, whole_forward:
        backward(model, rank)
        assert_gradients(model, plain_gradients(world, backward))
        model.zero_grad()


class Branches(nn.Module):
    """The modules of the list each take an input of their own."""

    def __init__(self):
        super().__init__()
        self.early, self.left, self.between, self.right = (mlp() for _ in range(4))

    def forward(self, x):
        early = self.early(x)
        return self.left(self.between(early)) * self.right(early)


@pytest.mark.slow
@on_ranks(2)
def test_the_modules_of_a_list_need_not_feed_each_other(rank, world):
    twins = Twins(Branches, rank, world).shard("early", "between")
    fsdpc.fully_shard([twins.model.right, twins.model.left, twins.model.left[0]])
    twins.shard("").train(steps=2)


@on_ranks(2)
def test_a_list_may_be_the_root(rank, world):
    twins = Twins(lambda: nn.Sequential(mlp(), mlp()), rank, world).shard("1.0")
    fsdpc.fully_shard(list(twins.model))
    twins.oracle.add_unit("", fsdpc.MixedPrecisionPolicy())
    twins.shards = dict(twins.model.named_parameters())
    twins.train(steps=3)
    assert all(type(p) is DTensor for p in twins.model.parameters())


def backward_by_chunks_through_the_state(model, rank):
    """With the private settings that torchtitan saves, changes and puts back."""
    names = "post_forward_mesh_info", "reshard_after_backward", "reduce_grads", "all_reduce_grads"
    hidden = model(batch(rank, 0), with_head=False)
    detached = hidden.detach().requires_grad_()
    state = model.head._get_fsdp_state()
    state._lazy_init()
    groups = [group for each in state._state_ctx.all_states for group in each._fsdp_param_groups]
    [own] = [group for group in groups if group in state._fsdp_param_groups]
    assert {p.sharded_param for p in own.fsdp_params} >= set(model.head.parameters())
    assert not any(group._post_backward_pending for group in groups)
    saved = [(group, name, getattr(group, name)) for group in groups for name in names]
    model.head.set_reshard_after_forward(False, recurse=False)
    for group in groups:
        group.reshard_after_backward = group.reduce_grads = False
    state._state_ctx.is_last_backward = False
    model.head.unshard()
    for i, chunk in enumerate(detached.chunk(4)):
        assert own._post_backward_pending == (i > 0) and not state._modules_to_run_forward
        own.reduce_grads = i == 3
        score(model.head(chunk)).backward()
    state._state_ctx.is_last_backward = True
    for entry in saved:
        setattr(*entry)
    own.reshard()
    hidden.backward(detached.grad)


@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2)
def test_a_trainer_may_steer_the_chunks_through_fsdp2s_private_state(rank, world, tied):
    want = plain_gradients(world, lambda m, r: backward_by_chunks(m, r, 0, False), tied=tied)
    torch.manual_seed(0)
    model = decoder(fsdpc, False, tied=tied)
    for _ in range(2):
        backward_by_chunks_through_the_state(model, rank)
        assert_gradients(model, want)
        model.zero_grad()
