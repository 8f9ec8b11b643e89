"""Objects and large containers that pass through a unit, or lie on its modules."""

import collections
import sys
import types

import pytest
import torch
from oracle import BF16, FP32, Twins, assert_same, batch, batch_loss
from parts import Box, Part, chain, nested, shows_shards
from ranks import on_ranks
from torch import nn

from fsdpc import MixedPrecisionPolicy

WIDENING = MixedPrecisionPolicy(BF16, FP32, output_dtype=FP32)


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


class Forwarding(Box):
    def __getattr__(self, name):
        return getattr(self.value, name)


OBJECTS = {
    "plain": (Box, lambda box: box.value),
    "namespace": (lambda y: types.SimpleNamespace(y=y), lambda box: box.y),
    "slots": (Slotted, lambda box: box.value),
    "forwarding": (Forwarding, lambda box: box.value),
    "deque": (lambda y: collections.deque([y]), lambda box: box[0]),
    "user dict": (lambda y: collections.UserDict(y=y), lambda box: box["y"]),
    "read-only dict": (lambda y: types.MappingProxyType({"y": y}), lambda box: box["y"]),
    "nested": (lambda y: (1, Box({"y": [Box(y)]})), lambda box: box[1].value["y"][0].value),
    "distribution": (lambda y: torch.distributions.Normal(y, 1.0), lambda box: box.loc),
}


@on_ranks(2)
def test_output_dtype_reaches_into_objects(rank, world):
    for name, (wrap, unwrap) in OBJECTS.items():
        twins = nested(rank, world, lambda p, x, wrap=wrap: wrap(chain(p, x)), mp_policy=WIDENING)
        x = batch(rank, 0)
        result = twins.model.inner(x)
        assert type(result) is type(wrap(x)), name
        want = chain(twins.oracle.replica(rank).inner, x.to(BF16)).float()
        assert_same(unwrap(result), want, name)
        unwrap(result).sum().backward()
        assert twins.shards["inner.a.weight"].grad is not None and shows_shards(twins.model)


@on_ranks(2)
def test_an_object_that_one_unit_has_cast_may_go_into_the_next(rank, world):
    def inner(part, box):
        return Box(chain(part, box.value))

    def outer(part, x):
        first = part.inner(Box(x))
        second = part.inner(first)
        assert first.value.dtype is second.value.dtype is FP32
        return second.value

    twins = nested(rank, world, inner, outer, mp_policy=WIDENING)
    plain, x = twins.oracle.replica(rank).inner, batch(rank, 0)
    assert_same(y := twins.model(x), chain(plain, chain(plain, x.to(BF16))).float())
    y.sum().backward()
    assert twins.shards["inner.a.weight"].grad is not None


@on_ranks(2)
def test_a_cache_that_goes_in_and_comes_out_is_neither_copied_nor_cast(rank, world):
    def inner(part, x, cache):
        cache.value.append(y := chain(part, x))
        return y * 2, cache

    twins, cache = nested(rank, world, inner, mp_policy=WIDENING), Box([])
    for count in 1, 2:
        y, returned = twins.model.inner(batch(rank, count), cache)
        assert y.dtype is FP32 and returned is cache
        assert [kept.dtype for kept in cache.value] == count * [BF16]


@on_ranks(2)
def test_containers_may_be_deeper_than_the_stack(rank, world):
    def bury(value):
        for _ in range(2 * sys.getrecursionlimit()):
            value = [value]
        return value

    def dig(value):
        while isinstance(value, list):
            (value,) = value
        return value

    twins = nested(rank, world, lambda p, x: bury(chain(p, dig(x))), mp_policy=WIDENING)
    x = batch(rank, 0)
    want = chain(twins.oracle.replica(rank).inner, x.to(BF16)).float()
    assert_same(dig(twins.model.inner(bury(x))), want)


def calls_in_a_step(twins):
    """Of Python's functions and of built-in ones, once the model has settled."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    for profiler in None, None, note:
        sys.setprofile(profiler)
        try:
            batch_loss(twins.model, twins.rank, 0).backward()
        finally:
            sys.setprofile(None)
    twins.model.zero_grad()
    return count


def noting(part, x):
    y = chain(part, x)
    part.statistic = y.abs().mean()
    return y


TABLES = {
    "dict": lambda n: {str(i): i for i in range(n)},
    "list of pairs": lambda n: [(i, [i]) for i in range(n)],
    "set": lambda n: set(range(n)),
    "object": lambda n: Box({i: Box(i) for i in range(n)}),
    "tensors": lambda n: list(torch.zeros(n)),
}


@on_ranks(2)
def test_the_size_of_what_a_module_holds_adds_no_work(rank, world):
    twins = nested(rank, world, noting)
    for name, table in TABLES.items():
        counts = []
        for size in 1_000, 20_000:
            twins.model.inner.b.table = table(size)
            counts.append(calls_in_a_step(twins))
        assert counts[1] < 1.1 * counts[0], name
    twins.train()


@on_ranks(2)
def test_a_large_table_on_a_module_is_not_read_through(rank, world):
    """A loop in C makes no calls, so this counts the items that it takes."""
    taken = 0

    class Table(list):
        def __iter__(self):
            nonlocal taken
            for item in super().__iter__():
                taken += 1
                yield item

    twins = nested(rank, world, noting)
    twins.model.inner.table = Table(range(20_000))
    twins.backward()
    assert taken < 2_000


def into_dict(part, x, log):
    log[len(log)] = (y := chain(part, x)).mean()
    return y, log


def into_list(part, x, log):
    log.append((y := chain(part, x)).mean())
    return y, log


def into_tuple(part, x, log):
    return (y := chain(part, x)), (*log, y.mean())


@pytest.mark.parametrize("policy", [MixedPrecisionPolicy(), MixedPrecisionPolicy(BF16, FP32)])
@pytest.mark.parametrize(
    ("block", "empty"), [(into_dict, dict), (into_list, list), (into_tuple, tuple)]
)
@on_ranks(2)
def test_side_losses_handed_from_unit_to_unit_cost_each_the_same(rank, world, block, empty, policy):
    def through_all(part, x):
        log = empty()
        for layer in part.blocks:
            x, log = layer(x, log)
        return x + sum(log.values() if empty is dict else log)

    def twins_of(count):
        def build():
            model = Part(through_all)
            model.blocks = nn.ModuleList(Part(block) for _ in range(count))
            return model

        units = [f"blocks.{i}" for i in range(count)]
        return Twins(build, rank, world).shard(*units, "", mp_policy=policy)

    few, many = twins_of(20), twins_of(100)
    assert calls_in_a_step(many) < 5.5 * calls_in_a_step(few)
    if policy.param_dtype is None:
        few.train(steps=1)
