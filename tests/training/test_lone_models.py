"""Models that only one rank builds, beside those that all ranks train."""

import copy

import pytest
import torch
import torch.distributed as dist
from oracle import Twins, batch_loss
from ranks import on_ranks
from torch.distributed.device_mesh import DeviceMesh
from toys import Stack, mlp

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
    alone, twins = dist.new_group([1]), [sharded_stack()]
    for name, build in EXTRAS.items():
        if rank == 1 and name != "a twin":
            build(twins[0], alone)
    twins.append(sharded_stack())
    with pytest.raises(RuntimeError, match=r"rank 0 .*\(model 1\), rank 1 .*\(model 2\)"):
        batch_loss(twins[rank], rank, 0)


@on_ranks(2)
def test_ranks_in_models_that_differ_only_further_down_are_told_where(rank, world):
    models = [Stack(), Stack()]
    models[1].second = mlp(hidden=7)
    for model in models:
        for name in Stack.UNITS:
            fully_shard(model.get_submodule(name))
    with pytest.raises(RuntimeError, match=r"in different models: the shape of second\.0\.bias"):
        batch_loss(models[rank], rank, 0)
