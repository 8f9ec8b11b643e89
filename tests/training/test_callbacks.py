"""The user's code inside a collective: what it raises, and what it refers to."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from meshes import AllGather, ReduceScatter, mesh_of
from oracle import CloseTwins, batch_loss
from ranks import on_ranks
from toys import Stack


class Refusal(RuntimeError):
    pass


def with_gather(unit, action):
    class Gather(AllGather):
        def allocate(self, size, **options):
            action()
            return super().allocate(size, **options)

    unit.set_custom_all_gather(Gather())


def with_reduction(unit, action):
    class Reduce(ReduceScatter):
        def __call__(self, **arguments):
            action()
            return super().__call__(**arguments)

    unit.set_custom_reduce_scatter(Reduce())


def with_all_reduce(unit, action):
    def all_reduce(tensor, group, op, async_op=False):
        action()
        return dist.all_reduce(tensor, op, group, async_op)

    unit.set_custom_all_reduce(all_reduce)


def with_hook(unit, action):
    unit.set_all_reduce_hook(lambda flat: action())


each_callback = pytest.mark.parametrize(
    "install", [with_gather, with_reduction, with_all_reduce, with_hook]
)


def twins_for(install, rank, world):
    mesh = mesh_of(replicas=world, shards=1) if install is with_all_reduce else None
    return CloseTwins(Stack, rank, world).shard(*Stack.UNITS, mesh=mesh)


@each_callback
@on_ranks(2)
def test_what_a_callback_raises_on_every_rank_keeps_its_class_and_training_goes_on(
    rank, world, install
):
    def fail_if_asked():
        if errors:
            raise errors.pop()

    twins, errors = twins_for(install, rank, world), []
    install(twins.model.second, fail_if_asked)
    twins.train(steps=2)
    for kind in torch.OutOfMemoryError, MemoryError, Refusal, RuntimeError, LookupError:
        errors.append(kind("not now"))
        with pytest.raises(kind, match="not now") as caught:
            batch_loss(twins.model, rank, 0).backward()
        assert caught.type is kind
        twins.model.zero_grad()
        twins.train(steps=2)


@each_callback
@pytest.mark.parametrize("left", ["after a step", "with a gather open"])
@on_ranks(2)
def test_a_model_is_collected_though_its_callback_refers_to_it(rank, world, install, left):
    twins = twins_for(install, rank, world)
    install(twins.model.second, lambda model=twins.model: None)
    twins.train(steps=1)
    if left == "with a gather open":
        twins.model.second.unshard(async_op=True)
    remains = [weakref.ref(part) for part in (twins.model, *twins.shards.values())]
    del twins
    gc.collect(), gc.collect()
    assert [part() for part in remains] == [None] * len(remains)
    twins_for(install, rank, world).train(steps=1)
