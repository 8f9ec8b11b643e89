"""A 2-D mesh: shards on its second dimension, replicas on its first."""

import pytest
import torch
import torch.distributed as dist
from meshes import assert_trains_like_fsdp2, mesh_of, one_backward
from oracle import (
    BF16,
    FP16,
    FP32,
    FP32_ROUNDING,
    CloseTwins,
    assert_same,
    batch,
    batch_loss,
    score,
    whole_of,
)
from ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from toys import MIXED, Experts, Stack, dictate, dictated, rows

from fsdpc import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard


def square():
    return mesh_of(replicas=2, shards=2)


def dictated_gradient(model, rank, values, dtype=FP32):
    """The whole gradient after a backward in which this rank's is `values`."""
    dictate(lambda *_: [rows(values, dtype)])(model, rank, 0).backward()
    gradient = model[0].weight.grad
    return None if gradient is None else whole_of(gradient)


@pytest.mark.slow
@on_ranks(4)
def test_any_grid_of_ranks_trains_like_the_oracle(rank, world):
    for shape in (2, 2), (4, 1), (1, 4):
        mesh = init_device_mesh(torch.get_default_device().type, shape)
        twins = CloseTwins(Stack, rank, world).shard(*Stack.UNITS, mesh=mesh, mp_policy=MIXED)
        assert {p.placements for p in twins.shards.values()} == {(Replicate(), Shard(0))}
        twins.train(steps=1)
        twins.train(steps=1, microbatches=2, set_to_none=False)
        twins.backward()
        twins.backward()


@pytest.mark.slow
@on_ranks(6)
def test_replicas_of_empty_shards_and_scalars_train(rank, world):
    twins = CloseTwins(lambda: dictated((2, 3), FP32, FP32)(), rank, world)
    twins.model[1].weight = torch.nn.Parameter(torch.tensor(1.5))
    twins = CloseTwins(lambda: twins.model, rank, world)
    twins.shard("", mesh=mesh_of(replicas=2, shards=3))
    twins.train(dictate(lambda r, i: [batch(r, i, (2, 3)), torch.tensor(3.0 * r)]), steps=2)


@pytest.mark.slow
@on_ranks(4)
def test_gradients_wait_as_shards_while_all_reduce_is_off(rank, world):
    twins = CloseTwins(Stack, rank, world).shard(*Stack.UNITS, mesh=square(), mp_policy=MIXED)
    for plan in ["shards", "shards", "all"], ["shards", "none", "all"], ["none", "shards", "all"]:
        for stage in plan:
            twins.model.set_requires_gradient_sync(stage != "none")
            twins.model.set_requires_all_reduce(stage == "all")
            twins.oracle.expect(sync=stage == "all")
            twins.backward()
        twins.step()

    twins.model.set_requires_all_reduce(False, recurse=False)
    twins.oracle.expect("", sync=False)
    twins.backward()
    twins.set_sync(True)
    twins.backward()
    twins.step()

    twins.model.set_requires_all_reduce(False)
    batch_loss(twins.model, rank, 99).backward()
    twins.model.reset_iter_state()
    twins.model.set_requires_all_reduce(True)
    twins.train(steps=1)


@pytest.mark.slow
@on_ranks(4)
def test_replicas_may_use_different_parameters(rank, world):
    def picking(picks):
        return lambda model, r, index: score(model(batch(r, index), picks[r]))

    twins = CloseTwins(Experts, rank, world).shard("", mesh=square())
    twins.backward(picking([[0], [0], [1], [2, 0]]))
    assert twins.shards["experts.3.0.weight"].grad is None
    twins.step()
    for last, picks in (False, [[3], [], [], []]), (True, [[], [], [], [1]]):
        twins.model.set_requires_all_reduce(last)
        twins.oracle.expect(sync=last)
        twins.backward(picking(picks))


@pytest.mark.slow
@on_ranks(4)
def test_a_unit_that_the_last_microbatch_skips_is_still_all_reduced(rank, world):
    twins = CloseTwins(Experts, rank, world).shard("experts.0", "experts.1", "", mesh=square())
    for last, picks in (False, [0]), (True, [1]):
        twins.model.set_requires_all_reduce(last)
        twins.oracle.expect(sync=last)
        twins.backward(lambda model, r, index, picks=picks: score(model(batch(r, index), picks)))


@pytest.mark.slow
@on_ranks(4)
def test_the_factor_is_applied_once_over_both_dimensions(rank, world):
    mesh = square()
    for dtype in FP32, BF16, FP16:
        for factor, want in (None, 7.5), (1, 30), (2, 15), (3, 10), (0.5, 60):
            policy = MixedPrecisionPolicy(reduce_dtype=dtype)
            model = fully_shard(dictated((4, 1), FP32)(), mesh=mesh, mp_policy=policy)
            model.set_gradient_divide_factor(factor)
            assert_same(dictated_gradient(model, rank, [3.0 * (rank + 1)]), rows([want]))


@on_ranks(4)
def test_fp16_overflows_in_neither_stage(rank, world):
    policy = MixedPrecisionPolicy(FP16, FP16)
    model = fully_shard(dictated((4, 2), FP32)(), mesh=square(), mp_policy=policy)
    assert_same(dictated_gradient(model, rank, [49152.0, 1.0], FP16), rows([49152.0, 1.0]))


@pytest.mark.slow
@on_ranks(4)
def test_hybrid_sharding_goes_with_the_other_options(rank, world):
    mesh = square()
    for options in [
        {"reshard_after_forward": False},
        {"offload_policy": CPUOffloadPolicy()},
        {"shard_placement_fn": lambda p: Shard(-1)},
    ]:
        twins = CloseTwins(Stack, rank, world)
        twins.model.first[0].requires_grad_(False)
        twins.oracle.model.first[0].requires_grad_(False)
        twins.shard(*Stack.UNITS, mesh=mesh, mp_policy=MIXED, **options)
        twins.model.set_reduce_scatter_max_input_buffers(2)
        twins.train(steps=2, microbatches=2)


@on_ranks(4)
def test_hybrid_sharding_agrees_with_fsdp2(rank, world):
    mesh = square()

    def build(library):
        model = Stack()
        for unit in Stack.UNITS:
            library.fully_shard(model.get_submodule(unit), mesh=mesh)
        return model

    def two_microbatches(model, rank, step):
        model.set_requires_all_reduce(False)
        one_backward(model, rank, 2 * step)
        assert all(p.grad is None for p in model.parameters())
        model.set_requires_all_reduce(True)
        return one_backward(model, rank, 2 * step + 1)

    assert_trains_like_fsdp2(build, rank, two_microbatches)


@pytest.mark.slow
@on_ranks(4)
def test_a_hook_can_do_the_replicas_all_reduce(rank, world):
    mesh = square()

    def average(flat):
        dist.all_reduce(flat, group=mesh.get_group("replicas"))
        flat /= 2

    def picking(model, r, index):
        return score(model(batch(r, index), [0, 1] if r < 2 else [0]))

    twins = CloseTwins(lambda: Experts((11, 3)), rank, world)
    twins.shard("experts.0", "", mesh=mesh["shards"], mp_policy=MIXED)
    twins.model.set_all_reduce_hook(average)
    stream = torch.get_device_module(mesh.device_type).Stream()
    twins.model.experts[0].set_all_reduce_hook(average, stream=stream)
    twins.train(picking, steps=1, microbatches=2, set_to_none=False)
    twins.backward(picking)
    twins.backward(picking)


@pytest.mark.parametrize("replicas", [1, 2])
@on_ranks(4)
def test_a_hook_sees_the_tensor_that_it_sees_in_fsdp2(rank, world, replicas):
    mesh = square() if replicas == 2 else mesh_of(shards=4)
    seen = {}

    def build(library):
        def hook(flat):
            seen.setdefault(library, []).append(flat.clone())
            flat *= 3

        policy = library.MixedPrecisionPolicy(BF16, FP32)
        model = library.fully_shard(Stack().first, mesh=mesh, mp_policy=policy)
        model.set_all_reduce_hook(hook)
        return model

    def two_microbatches(model, rank, step):
        model.set_requires_all_reduce(False)  # which means nothing on one dimension
        one_backward(model, rank, 2 * step)
        model.set_requires_all_reduce(True)
        return one_backward(model, rank, 2 * step + 1)

    assert_trains_like_fsdp2(build, rank, two_microbatches)
    for ours, theirs in zip(*seen.values(), strict=True):
        assert_same(ours, theirs, "the hook's tensor", FP32_ROUNDING)
