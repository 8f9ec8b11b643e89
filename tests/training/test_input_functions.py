"""`set_reduce_scatter_input_fn`, and the copies of `fsdpc.experimental`."""

import pytest
import torch
from features import needs
from oracle import BF16, FP32, CloseTwins, assert_same, batch, whole_of
from ranks import on_ranks
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as torchs
from torch.distributed.tensor import Shard
from toys import MIXED, Stack, dictate, dictated, rows

from fsdpc import experimental, fully_shard

pack = experimental.reduce_scatter_input_fn_with_native_copy


def train_with(function, rank, world):
    twins = CloseTwins(Stack, rank, world)
    twins.shard(*Stack.UNITS, mp_policy=MIXED, shard_placement_fn=lambda p: Shard(-1))
    twins.model.set_reduce_scatter_input_fn(function)
    twins.train(steps=1)
    twins.train(steps=1, microbatches=2)
    return twins


@on_ranks(1, 3)
def test_an_input_function_packs_each_reduction(rank, world):
    calls = []

    def watched(gradients, *, shard_dims, world_size):
        assert not torch.is_grad_enabled() and world_size == world
        calls.append((gradients[0].dtype, shard_dims))
        return pack(gradients, shard_dims=shard_dims, world_size=world_size)

    twins = train_with(watched, rank, world)
    dims = [1, 0, 1, 0], [1, 0, 1, 0], [1, 0]
    assert calls == [(dtype, each) for dtype in (BF16, FP32) for each in dims]
    twins.model.set_reduce_scatter_input_fn(None, recurse=False)
    twins.model.first.set_reduce_scatter_input_fn(pack)
    twins.train(steps=1)
    assert len(calls) == 7


@needs(torchs, "_default_reduce_scatter_input_fn")
@on_ranks(3)
def test_fsdp2s_own_input_function_has_the_same_layout(rank, world):
    train_with(torchs._default_reduce_scatter_input_fn, rank, world)


@on_ranks(2)
def test_what_an_input_function_makes_of_the_microbatches_sum_is_reduced(rank, world):
    def clamped(gradients, **layout):
        gradients[:] = [gradient.clamp(max=4) for gradient in gradients]
        return pack(gradients, **layout)

    def backward(sync, values):
        model.set_requires_gradient_sync(sync)
        dictate(lambda *_: [rows(values), None])(model, rank, 0).backward()

    model = fully_shard(dictated((4, 2), FP32, FP32)())
    model.set_reduce_scatter_input_fn(clamped)
    backward(False, [9, 9])
    model.reset_iter_state()
    backward(False, [3, 1])
    backward(True, [3, rank])
    assert_same(whole_of(model[0].weight.grad), rows([4, 1.5]))
    assert model[1].weight.grad is None

    model.zero_grad()
    backward(False, [3, 1])
    model.set_reduce_scatter_input_fn(None)
    backward(False, [0, 0])
    with pytest.raises(RuntimeError, match="between steps"):  # it could not see that sum
        model.set_reduce_scatter_input_fn(clamped)
    backward(True, [3, 1])
    assert_same(whole_of(model[0].weight.grad), rows([6, 2]))


@pytest.mark.backends("shm")
@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_two_copies_undo_each_other(as_bytes):
    wholes = [batch(0, i, shape) for i, shape in enumerate([(5, 2), (2, 4, 3), (2, 6)])]
    sizes, buffer = [4, 12, 4], torch.full((60,), torch.nan)
    pack(wholes, shard_dims=[0, 1, 1], world_size=3)(buffer)
    assert_same(buffer[40:44], torch.cat([wholes[0][4], torch.zeros(2)]))
    outputs = [torch.empty_like(whole) for whole in wholes]
    experimental.all_gather_output_fn_with_native_copy(
        buffer.view(torch.uint8) if as_bytes else buffer,
        outputs,
        split_sizes=[4 * size if as_bytes else size for size in sizes],
        outer_sizes=[1, 2, 2],
        world_size=3,
    )
    assert_same(outputs, wholes)
