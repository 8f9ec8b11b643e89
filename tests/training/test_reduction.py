"""The sum over ranks: its dtype, order and range."""

import pytest
import torch
from oracle import BF16, FP16, FP32, FP64, Twins, assert_same, batch
from ranks import on_ranks, run_ranks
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

# On GPUs, NCCL adds the ranks' terms: in the reduce dtype, and in an order of its own.
summed_by_the_engine = pytest.mark.backends("shm", "c10d")


def reduce_rows(rank, world, by_rank, compute, reduce):
    """One backward in which rank r's gradient has the rows `by_rank[r]`, or zeros past its end."""
    width = len(by_rank[0])
    by_rank = by_rank + [[0] * width] * world
    twins = Twins(dictated((4, width), FP64), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(compute, reduce))
    twins.backward(dictate(lambda rank, _: [rows(by_rank[rank], compute)]))
    return twins


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize(
    ("compute", "reduce"), [(BF16, FP32), (FP16, FP32), (FP32, BF16), (FP32, FP16)], ids=dtype_id
)
def test_training_with_a_wider_or_narrower_reduce_dtype(rank, world, compute, reduce):
    policy = MixedPrecisionPolicy(compute, reduce)
    Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=policy).train()


@on_ranks(2)
@pytest.mark.parametrize("reduce", [None, BF16, FP16, FP32, FP64], ids=dtype_id)
@pytest.mark.parametrize("compute", [BF16, FP16, FP32, FP64], ids=dtype_id)
def test_the_result_has_the_precision_of_the_reduce_dtype(rank, world, compute, reduce):
    twins = reduce_rows(rank, world, [[LARGE] * 4, SMALL], compute, reduce)
    assert_gradient(twins, [(LARGE + kept) / world for kept in KEPT[reduce or FP64]])


@on_ranks(1, 2, 4)
@pytest.mark.parametrize("reduce", [BF16, FP16, FP32], ids=dtype_id)
def test_each_gradient_is_narrowed_before_the_sum(rank, world, reduce):
    # Rounding only the result would keep all of SMALL, once LARGE has cancelled.
    by_rank = [[LARGE + small for small in SMALL], [-LARGE] * 4]
    twins = reduce_rows(rank, world, by_rank, FP64, reduce)
    left = LARGE if world == 1 else 0
    assert_gradient(twins, [(left + kept) / world for kept in KEPT[reduce]])


@on_ranks(2)
@pytest.mark.parametrize(
    ("reduce", "want"), [(BF16, [2.0**17, 2.0**-30]), (FP16, [torch.inf, 0])], ids=dtype_id
)
def test_the_result_has_the_range_of_the_reduce_dtype(rank, world, reduce, want):
    twins = reduce_rows(rank, world, [[2.0**17, 2.0**-30]] * world, FP32, reduce)
    assert_gradient(twins, want)


@summed_by_the_engine
@on_ranks(4)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=dtype_id)
def test_partial_sums_of_a_16_bit_reduction_are_kept_in_fp32(rank, world, dtype):
    twins = reduce_rows(rank, world, [[LARGE], [2**-8], [-LARGE], [2**-8]], dtype, dtype)
    assert_gradient(twins, [2**-7 / world])


@summed_by_the_engine
@on_ranks(4)
@pytest.mark.parametrize("reduce", [BF16, FP32, FP64], ids=dtype_id)
def test_every_shard_is_summed_in_rank_order(rank, world, reduce):
    # A term added while the sum is 2**60 is lost, so only the last one survives.
    twins = reduce_rows(rank, world, [[2.0**60], [1], [-(2.0**60)], [2]], BF16, reduce)
    assert_gradient(twins, [2 / world])


@on_ranks(2, 3, 4)
def test_fp16_does_not_overflow_on_the_way(rank, world):
    limits = [61440, -61440]  # a sum of two overflows, and none of up to four needs rounding
    assert_gradient(reduce_rows(rank, world, [limits] * world, FP16, FP16), limits)


@summed_by_the_engine
@on_ranks(2, 3, 4)
def test_fp16_neither_overflows_nor_underflows_on_the_way(rank, world):
    limits = [65504, -65504, 2**-24]
    assert_gradient(reduce_rows(rank, world, [limits] * world, FP16, FP16), limits)


@on_ranks(3)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=dtype_id)
def test_infinities_and_nan_reach_the_gradient(rank, world, dtype):
    inf, nan = torch.inf, torch.nan
    twins = reduce_rows(
        rank, world, [[1, inf, 1, 1], [inf, -inf, 1, 1], [1, 1, nan, 1]], dtype, dtype
    )
    assert_gradient(twins, [inf, nan, nan, 1])


@on_ranks(2, 3)
def test_the_result_is_rounded_to_the_master_dtype_before_it_is_added(rank, world):
    twins = Twins(dictated((4, 1), BF16), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(FP32, FP32))
    # 256 + 1 is a tie in bf16 and stays 256; with the second term unrounded it would become 258.
    loss = dictate(lambda _, index: [rows([1 + 2**-10 if index else 256])])
    twins.backward(loss)
    twins.backward(loss)
    assert_gradient(twins, [256])


def test_every_run_gives_the_same_bits():
    def train(rank, world):
        model = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED).model
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for index in range(4):
            model(batch(rank, index)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cat([p.detach().to_local().flatten() for p in model.parameters()])

    first, *others = (torch.cat(run_ranks(train, 4)) for _ in range(3))
    assert first.isfinite().all()
    for other in others:
        assert_same(other.view(torch.int32), first.view(torch.int32))
