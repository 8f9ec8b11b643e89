"""set_gradient_divide_factor: applied exactly once, to the unit that it is set on."""

import pytest
import torch
from oracle import BF16, FP16, FP32, FP64, Twins, assert_shard_of, batch
from ranks import on_ranks
from toys import (
    KEPT,
    LARGE,
    MIXED,
    SMALL,
    Stack,
    assert_gradient,
    dictate,
    dictated,
    dtype_id,
    rows,
)

from fsdpc import MixedPrecisionPolicy


def set_factor(twins, factor):
    twins.model.set_gradient_divide_factor(factor)
    twins.oracle.expect("", factor=factor)


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("force_sum", [False, True], ids=["any_op", "sum_forced"])
@pytest.mark.parametrize("reduce", [FP32, BF16, FP16], ids=dtype_id)
def test_the_factor_is_applied_once(rank, world, reduce, force_sum):
    twins = Twins(dictated((4, 1), FP32), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16, reduce))
    twins.model.set_force_sum_reduction_for_comms(force_sum)
    total = 12 * sum(range(1, world + 1))
    for factor in None, 6, world, 1, 0.5, 2 * world:
        if factor:
            set_factor(twins, factor)
        twins.backward(dictate(lambda rank, _: [rows([12 * (rank + 1)], BF16)]))
        assert_gradient(twins, [total / (factor or world)])
        twins.step()


@on_ranks(2, 3)
@pytest.mark.parametrize("force_sum", [False, True], ids=["any_op", "sum_forced"])
@pytest.mark.parametrize(
    ("compute", "reduce"), [(BF16, FP32), (BF16, BF16), (BF16, None), (FP32, FP16)], ids=dtype_id
)
def test_the_factor_never_changes_the_reduce_dtype(rank, world, compute, reduce, force_sum):
    twins = Twins(dictated((4, 4), FP64), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(compute, reduce))
    twins.model.set_force_sum_reduction_for_comms(force_sum)
    set_factor(twins, 8)
    by_rank = [[LARGE] * 4, SMALL, [0] * 4]
    twins.backward(dictate(lambda rank, _: [rows(by_rank[rank], compute)]))
    assert_gradient(twins, [(LARGE + kept) / 8 for kept in KEPT[reduce or FP64]])


@on_ranks(1, 2)
def test_the_factor_divides_rather_than_multiplying_by_its_inverse(rank, world):
    twins = Twins(dictated((4, 64), FP32), rank, world).shard("")
    set_factor(twins, 7)
    gradient = batch(0, 0, (4, 64))
    twins.backward(dictate(lambda rank, _: [None if rank else gradient]))
    quotient = (gradient.double() / 7).float()
    assert not torch.equal(quotient, gradient * (1 / 7))
    assert_shard_of(twins.shards["0.weight"].grad, quotient)


@on_ranks(1, 3)
def test_accumulated_gradients_are_divided_once(rank, world):
    twins = Twins(dictated((4, 1), FP32), rank, world).shard("", mp_policy=MIXED)
    set_factor(twins, 4)
    for sync in False, False, True, True:
        twins.set_sync(sync)
        twins.backward(dictate(lambda *_: [rows([1], BF16)]))
    assert_gradient(twins, [world])


@on_ranks(4)
def test_fp16_does_not_overflow_under_a_factor(rank, world):
    twins = Twins(dictated((4, 1), FP32), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(FP16, FP16))
    # The first overflows if the sum is held in fp16, the second if each term is divided first.
    # Every partial sum has few enough digits for fp16, so their order does not matter.
    for factor, by_rank in (8, [61440] * 4), (0.25, [61440, -61440, 32, 32]):
        set_factor(twins, factor)
        twins.backward(dictate(lambda rank, _, by_rank=by_rank: [rows([by_rank[rank]], FP16)]))
        assert_gradient(twins, [sum(by_rank) / factor])
        twins.step()


@on_ranks(1, 2)
@pytest.mark.parametrize("unit", ["", "first"], ids=["root", "child"])
def test_the_factor_belongs_to_the_unit_it_is_set_on(rank, world, unit):
    twins = Twins(Stack, rank, world).shard("first.0", *Stack.UNITS, mp_policy=MIXED)
    twins.model.get_submodule(unit).set_gradient_divide_factor(5)
    twins.oracle.expect(unit, factor=5)
    twins.train()


@on_ranks(2)
@pytest.mark.parametrize(
    ("unit", "affected"),
    [("", ["first.0", *Stack.UNITS]), ("first", ["first.0", "first"])],
    ids=["root", "child"],
)
def test_recurse_sets_the_factor_on_nested_units(rank, world, unit, affected):
    twins = Twins(Stack, rank, world).shard("first.0", *Stack.UNITS, mp_policy=MIXED)
    twins.model.get_submodule(unit).set_gradient_divide_factor(5, recurse=True)
    twins.oracle.expect(*affected, factor=5)
    twins.train()


@on_ranks(2)
def test_a_unit_without_parameters_passes_its_factor_to_those_that_have_none(rank, world):
    twins = Twins(Stack, rank, world).shard("head", *Stack.UNITS)
    twins.model.first.set_gradient_divide_factor(3)
    for factor in 5, 7:
        twins.model.set_gradient_divide_factor(factor)
        twins.oracle.expect(factor=factor)
        twins.oracle.expect("first", factor=3)
        twins.train(steps=1)
    twins.model.set_gradient_divide_factor(5, recurse=True)
    twins.oracle.expect(factor=5)
    twins.train(steps=1)
