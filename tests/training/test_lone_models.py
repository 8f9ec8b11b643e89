"""Models that only one rank builds, beside those that all ranks train."""

import copy

import pytest
import torch
import torch.distributed as dist
from oracle import Twins, assert_same, batch, batch_loss, score
from ranks import on_ranks
from torch.distributed.device_mesh import DeviceMesh
from toys import Experts, Stack, mlp

from fsdpc import fully_shard


def sharded_stack(**options):
    model = Stack()
    for name in Stack.UNITS:
        fully_shard(model.get_submodule(name), **options)
    return model


def on_meta(model, alone):
    with torch.device("meta"):
        stack = Stack()
    return [fully_shard(stack.get_submodule(name)) for name in Stack.UNITS]


def run_alone(model, alone):
    mesh = DeviceMesh.from_group(alone, torch.get_default_device().type)
    batch_loss(sharded_stack(mesh=mesh), 0, 0).backward()


EXTRAS = {
    "on meta": on_meta,
    "run alone": run_alone,
    "of another shape": lambda model, alone: fully_shard(mlp()),
    "only a block": lambda model, alone: fully_shard(Stack().first),
    "a copy": lambda model, alone: copy.deepcopy(model),
    "a twin": lambda model, alone: sharded_stack(),
}


@pytest.mark.parametrize("kept", [False, True], ids=["dropped", "kept"])
@on_ranks(2)
def test_what_one_rank_builds_does_not_keep_later_or_earlier_models_from_training(
    rank, world, kept
):
    alone, extras = dist.new_group([1]), []
    first = Twins(Stack, rank, world).shard(*Stack.UNITS)
    for build in EXTRAS.values():
        if rank == 1:
            extras.append(build(first.model, alone))
        if not kept:
            extras.clear()
        Twins(Stack, rank, world).shard(*Stack.UNITS).train(steps=1)
        first.train(steps=2)


@on_ranks(2)
def test_twins_are_still_told_apart_after_one_rank_has_built_what_is_not_their_like(rank, world):
    alone, twins = dist.new_group([1]), [Twins(Stack, rank, world).shard(*Stack.UNITS)]
    for name, build in EXTRAS.items():
        if rank == 1 and name != "a twin":
            build(twins[0].model, alone)
    twins.append(Twins(Stack, rank, world).shard(*Stack.UNITS))
    twins[1].train(steps=1)
    want = batch_loss(twins[rank].oracle.replica(rank), rank, 0)
    assert_same(batch_loss(twins[rank].model, rank, 0), want)


@on_ranks(2)
def test_a_rank_with_a_spare_twin_serves_from_the_one_in_use(rank, world):
    spares = [Twins(Experts, rank, world).shard("experts.0", "") for _ in range(rank)]
    for p in (p for spare in spares for p in spare.model.parameters()):
        p.detach().to_local().zero_()
    twins = Twins(Experts, rank, world).shard("experts.0", "")
    twins.train(lambda model, r, index: score(model(batch(r, index), [r])), steps=1)


@on_ranks(2)
def test_ranks_in_models_that_differ_only_further_down_are_told_where(rank, world):
    model = Stack()
    if rank == 1:
        model.second = mlp(hidden=7)
    for name in Stack.UNITS:
        fully_shard(model.get_submodule(name))
    with pytest.raises(RuntimeError, match=r"in different models: the shape of second\.0\.bias"):
        batch_loss(model, rank, 0)
