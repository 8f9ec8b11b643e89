"""Gradient accumulation over microbatches, with and without sync."""

import pytest
from oracle import BF16, FP16, FP32, FP64, Twins, batch, batch_loss, score
from ranks import on_ranks
from toys import (
    KEPT,
    LARGE,
    MIXED,
    SMALL,
    Experts,
    Stack,
    assert_gradient,
    dictate,
    dictated,
    dtype_id,
    gathered_units,
    rows,
)

from fsdpc import MixedPrecisionPolicy

keep_or_reshard = pytest.mark.parametrize("keep", [False, True], ids=["resharded", "kept"])


def accumulate(twins, loss, microbatches, keep):
    """Sync in the last microbatch. With `keep`, parameters stay gathered until then."""
    for remaining in reversed(range(microbatches)):
        twins.set_sync(remaining == 0)
        twins.model.set_is_last_backward(remaining == 0)
        twins.model.set_reshard_after_backward(remaining == 0 or not keep)
        twins.backward(loss)
        assert bool(gathered_units(twins)) == (keep and remaining > 0)


@on_ranks(1, 2, 3, 4)
@keep_or_reshard
@pytest.mark.parametrize("set_to_none", [True, False], ids=["to_none", "to_zero"])
def test_bf16_microbatches_accumulate_in_fp32(rank, world, keep, set_to_none):
    twins = Twins(Stack, rank, world)
    twins.shard(*Stack.UNITS, mp_policy=MIXED, reshard_after_forward=not keep)
    for _ in range(2):
        accumulate(twins, batch_loss, 3, keep)
        twins.step(set_to_none)
        assert all((p.grad is None) == set_to_none for p in twins.model.parameters())


@on_ranks(2)
@keep_or_reshard
@pytest.mark.parametrize(
    ("compute", "reduce"),
    [
        (BF16, None),
        (BF16, BF16),
        (FP16, FP16),
        (BF16, FP32),
        (FP16, FP64),
        (FP32, BF16),
        (FP32, FP16),
    ],
    ids=dtype_id,
)
def test_the_running_sum_has_the_reduce_dtype(rank, world, compute, reduce, keep):
    twins = Twins(dictated((4, 4), FP64), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(compute, reduce))
    terms = [[LARGE] * 4, SMALL, [-LARGE] * 4]
    accumulate(twins, dictate(lambda _, index: [rows(terms[index], compute)]), 3, keep)
    assert_gradient(twins, KEPT[reduce or FP64])


@on_ranks(1, 2)
@keep_or_reshard
@pytest.mark.parametrize("when", [0, 1, 2], ids=["first", "middle", "last"])
def test_a_parameter_may_be_used_in_one_microbatch_only(rank, world, when, keep):
    def loss(model, rank, index):
        return score(model(batch(rank, index), [0, 1] if index % 3 == when else [0]))

    twins = Twins(Experts, rank, world).shard("", mp_policy=MIXED)
    for _ in range(2):
        accumulate(twins, loss, 3, keep)
        assert twins.shards["experts.1.0.weight"].grad is not None
        twins.step()


@on_ranks(1, 3)
def test_synced_microbatches_add_up_in_the_master_dtype(rank, world):
    twins = Twins(dictated((4, 4), FP32), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16, BF16))
    terms = [[LARGE] * 4, SMALL, [-LARGE] * 4]
    for _ in terms:
        twins.backward(dictate(lambda _, index: [rows(terms[index], BF16)]))
    assert_gradient(twins, KEPT[FP32])


@on_ranks(2)
@pytest.mark.parametrize("set_to_none", [True, False], ids=["to_none", "to_zero"])
def test_zero_grad_drops_unsynced_gradients(rank, world, set_to_none):
    twins = Twins(dictated((4, 1), FP32), rank, world).shard("", mp_policy=MIXED)
    loss = dictate(lambda _, index: [rows([2**index], BF16)])
    twins.backward(loss)
    twins.set_sync(False)
    twins.backward(loss)
    assert_gradient(twins, [1])
    twins.model.zero_grad(set_to_none)
    twins.oracle.zero_grad(set_to_none)
    twins.set_sync(True)
    twins.backward(loss)
    assert_gradient(twins, [4])


@on_ranks(2)
def test_sync_can_be_off_for_the_root_alone(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    twins.model.set_requires_gradient_sync(False, recurse=False)
    twins.oracle.expect("", sync=False)
    twins.backward()
    assert twins.shards["head.weight"].grad is None
    assert twins.shards["first.0.weight"].grad is not None
    twins.set_sync(True)
    twins.backward()


@on_ranks(1, 2)
def test_a_backward_that_is_not_the_last_still_counts(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    for index, last in enumerate([False, False, True] * 2):
        twins.model.set_is_last_backward(last)
        batch_loss(twins.model, rank, index).backward()
        twins.oracle.backward(batch_loss, index)
        if last:  # until then, reductions may be in flight
            twins.check_gradients()
            twins.step()
