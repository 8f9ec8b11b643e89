"""Recomputing activations in backward, inside units and around them."""

import functools
import warnings

import pytest
import torch
from oracle import Twins, batch, score
from ranks import on_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from toys import MIXED, Stack, gathered_units

import fsdpc

KINDS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
        ),
    },
}

PLACES = {
    "inside": lambda m, run, x: m.head(m.second(m.first(x))),
    "around-each": lambda m, run, x: m.head(run(m.second, run(m.first, x))),
    "around-both": lambda m, run, x: m.head(run(lambda h: m.second(m.first(h)), x)),
    "around-a-layer-of-the-root": lambda m, run, x: run(m.head, m.second(m.first(x))),
    "nested": lambda m, run, x: m.head(run(lambda h: run(m.second, run(m.first, h)), x)),
}


def loss(model, rank, index):
    return score(model(batch(rank, index).requires_grad_()))


def recomputing(twins, place, kind):
    """Only the sharded model recomputes."""
    warnings.filterwarnings("ignore", "None of the inputs")  # the first run of a nested one
    model, run = twins.model, functools.partial(checkpoint, **KINDS[kind])
    model.forward = functools.partial(PLACES[place], model, run)
    if place == "inside":
        for block in model.first, model.second:
            block.forward = functools.partial(run, block.forward)
    return twins


@on_ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reshard", [True, False], ids=["reshard", "keep"])
def test_recomputing_changes_no_gradient(rank, world, kind, reshard):
    for place in PLACES:
        twins = recomputing(Twins(Stack, rank, world), place, kind)
        twins.shard(*Stack.UNITS, mp_policy=MIXED, reshard_after_forward=reshard)
        twins.train(loss, steps=2)
        twins.train(loss, steps=1, microbatches=2)
        assert not gathered_units(twins), place


@on_ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_the_whole_model_can_be_recomputed(rank, world, kind):
    def recomputed(model, rank, index):
        return score(checkpoint(model, batch(rank, index).requires_grad_(), **KINDS[kind]))

    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    twins.train(recomputed)
    assert not gathered_units(twins)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_recomputed_unit_is_freed_before_backward_goes_on(rank, world, kind):
    def probed(model, rank, index):
        x = batch(rank, index).requires_grad_()
        if model is twins.model:
            x.register_hook(lambda _: seen.append(gathered_units(twins) - {""}))
        return score(model(x))

    for place in PLACES:
        for frozen in False, True:
            seen = []
            twins = recomputing(Twins(Stack, rank, world), place, kind)
            for model in twins.model, twins.oracle.model:
                model.second.requires_grad_(not frozen)
            twins.shard(*Stack.UNITS, mp_policy=MIXED).train(probed, steps=2)
            assert seen == [set(), set()], (place, frozen)


@on_ranks(2)
@pytest.mark.parametrize("impl", CheckpointImpl, ids=lambda impl: impl.name.lower())
def test_checkpoint_wrapper_goes_inside_or_around_a_unit(rank, world, impl):
    for order in "wrap-then-shard", "shard-then-wrap", "wrap-last":
        twins = Twins(Stack, rank, world)
        model = twins.model

        def wrap(model=model):
            for name in "first", "second":
                setattr(model, name, checkpoint_wrapper(getattr(model, name), impl))

        if order == "wrap-then-shard":
            wrap()
        twins.shard("first", "second", mp_policy=MIXED)
        if order == "shard-then-wrap":
            wrap()
        twins.shard("", mp_policy=MIXED)
        if order == "wrap-last":
            wrap()
        assert isinstance(model.first, fsdpc.FSDPModule) == (order == "wrap-then-shard")
        names = list(twins.oracle.model.state_dict())
        twins.shards = dict(zip(names, model.parameters(), strict=True))
        twins.train(loss, steps=2)
        assert list(model.state_dict()) == names
        model.load_state_dict({k: v / 2 for k, v in twins.oracle.model.state_dict().items()})
        for p in twins.oracle.model.parameters():
            p.data /= 2
        twins.train(loss, steps=1)
