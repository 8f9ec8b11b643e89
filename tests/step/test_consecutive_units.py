"""One unit's output going straight into the next."""

import functools

import pytest
import torch
from oracle import Twins, assert_same, batch, batch_loss, score
from parts import Part, chain, shows_shards
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def joined(part, x):
    """Its output is the newest node, and no view."""
    return x + chain(part, x)


def in_turn(part, x):
    return part.b(part.second(part.first(part.a(x))))


def pair(rank, world, outer=in_turn, second=joined):
    def build():
        model = Part(outer)
        model.first, model.second = Part(joined), Part(second)
        return model

    return Twins(build, rank, world).shard("first", "second", "")


def drop_second(part, x):
    part.second(h := part.first(part.a(x)))
    return part.b(h)


def skip_around_second(part, x):
    h = part.first(part.a(x))
    return part.b(part.second(h) * h)


def feed_twice(part, x):
    h = part.first(part.a(x))
    return part.b(part.second(h) * part.second(h))


def double_between(part, x):
    h = part.first(part.a(x))
    out = part.second(h)
    h.register_hook(lambda gradient: 2 * gradient)
    return part.b(out)


def recompute_both(**options):
    def both(part, h):
        return part.second(part.first(h)).tanh()

    return lambda p, x: p.b(checkpoint(both, p, p.a(x), **options))


SAVE_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)

MODELS = {
    "plain": (in_turn, joined),
    "second output unused": (drop_second, joined),
    "skip connection": (skip_around_second, chain),
    "second called twice on it": (feed_twice, chain),
    "first called on its own output": (lambda p, x: p.b(p.first(p.first(p.a(x)))), joined),
    "passed through": (skip_around_second, lambda p, x: x),
    "passed through beside a result": (
        lambda p, x: p.b(torch.mul(*p.second(p.first(p.a(x))))),
        lambda p, x: (x, chain(p, x)),
    ),
    "ignored": (skip_around_second, lambda p, x: chain(p, torch.ones(4, 8))),
    "edited in place": (skip_around_second, lambda p, x: chain(p, x.relu_())),
    "edited in place and returned": (in_turn, lambda p, x: x.add_(p.a.bias)),
    "hook added afterwards": (double_between, joined),
    "checkpoint": (recompute_both(use_reentrant=False), joined),
    "reentrant checkpoint": (recompute_both(use_reentrant=True), joined),
    "selective checkpoint": (recompute_both(use_reentrant=False, context_fn=SAVE_PRODUCTS), joined),
}


@pytest.mark.parametrize("name", MODELS)
@on_ranks(2)
def test_consecutive_units_train_exactly_and_end_resharded(rank, world, name):
    twins = pair(rank, world, *MODELS[name])
    for _ in range(2):
        twins.backward()
        assert shows_shards(twins.model)
        twins.step()


@on_ranks(2)
def test_a_hook_between_two_units_finds_the_second_reduced_and_resharded(rank, world):
    seen = []

    def outer(part, x):
        out = part.second(h := part.first(part.a(x)))
        h.register_hook(lambda _: seen.append(shows_shards(part.second)))
        return out

    batch_loss(pair(rank, world, outer).model, rank, 0).backward()
    assert seen == [True]


@on_ranks(2)
def test_one_model_may_feed_another(rank, world):
    twins = Twins(lambda: nn.Sequential(Part(joined), Part(joined)), rank, world)
    twins.shard("0", "1").train(steps=2)


def with_hidden(part, x, log=False):
    h = part.first(part.a(x))
    if log:
        h.norm().item()
    return h, part.b(part.second(h))


@pytest.mark.parametrize("logging_rank", [None, 0])
@on_ranks(2)
def test_a_penalty_on_the_gradient_between_two_units_trains_exactly(rank, world, logging_rank):
    def penalised(model, rank, index):
        h, out = model(batch(rank, index), log=rank == logging_rank)
        (slope,) = torch.autograd.grad(score(out), h, create_graph=True)
        return score(out) + slope.square().sum()

    twins = pair(rank, world, with_hidden)
    twins.train(penalised, steps=2)
    assert shows_shards(twins.model)


@on_ranks(2)
def test_another_backward_may_come_before_that_penaltys(rank, world):
    def penalty(model, rank, index):
        h, out = model(batch(rank, index))
        (slope,) = torch.autograd.grad(score(out), h, create_graph=True)
        return slope.square().sum()

    def usual(model, rank, index):
        return score(model(batch(rank, index))[1])

    twins = pair(rank, world, with_hidden)
    later = penalty(twins.model, rank, 1)
    twins.backward(usual)
    later.backward()
    twins.oracle.backward(penalty, 1)
    twins.check_gradients()


@pytest.mark.parametrize("reshard", [True, False])
@on_ranks(2)
def test_a_rank_may_use_only_the_input_that_a_unit_has_returned(rank, world, reshard):
    def outer(part, x, both):
        result, same = part.second(part.first(part.a(x)))
        return part.b(result + same if both else same)

    twins = pair(rank, world, outer, lambda p, x: (chain(p, x), x))
    twins.model.second.set_reshard_after_forward(reshard)
    twins.train(lambda m, r, i: score(m(batch(r, i), both=r == 0)), steps=2)
    assert shows_shards(twins.model)


@on_ranks(2)
def test_the_tensor_between_two_units_may_retain_its_gradient(rank, world):
    def outer(part, x):
        part.kept = part.first(part.a(x))
        part.kept.retain_grad()
        return part.b(part.second(part.kept))

    twins = pair(rank, world, outer)
    twins.backward()
    assert_same(twins.model.kept.grad, twins.oracle.replicas[rank].kept.grad)


@on_ranks(2)
def test_their_graph_may_be_used_again(rank, world):
    twins = pair(rank, world)
    loss = batch_loss(twins.model, rank, 0)
    for keep in (True, False):
        loss.backward(retain_graph=keep)
        twins.oracle.backward(batch_loss, 0)
        twins.check_gradients()
