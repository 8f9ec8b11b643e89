"""param_dtype: what forward sees, while the shards stay in their master dtype."""

import pytest
import torch
from oracle import BF16, FP16, FP32, FP64, Twins, assert_same, batch
from ranks import on_ranks
from torch import nn
from toys import Stack, dtype_id, watch

from fsdpc import MixedPrecisionPolicy


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("compute", [BF16, FP16], ids=dtype_id)
def test_forward_and_backward_run_in_the_compute_dtype(rank, world, compute, reshard):
    twins = Twins(Stack, rank, world)
    twins.shard(
        *Stack.UNITS, mp_policy=MixedPrecisionPolicy(compute), reshard_after_forward=reshard
    )
    seen = watch(twins.model.second[0])
    twins.train()
    assert seen == {"input": compute, "weight": compute, "output": compute}
    assert {p.dtype for p in twins.model.parameters()} == {FP32}


@on_ranks(2)
@pytest.mark.parametrize("master", [FP64, FP32, BF16, FP16], ids=dtype_id)
def test_without_a_policy_the_master_dtype_computes(rank, world, master):
    twins = Twins(lambda: Stack().to(master), rank, world).shard(*Stack.UNITS)
    seen = watch(twins.model.head)
    twins.train(lambda model, rank, index: model(batch(rank, index, dtype=master)).square().mean())
    assert seen["weight"] == master


@on_ranks(3)
@pytest.mark.parametrize(
    ("master", "compute"), [(BF16, FP32), (FP16, BF16), (FP32, FP64), (FP64, FP16)], ids=dtype_id
)
def test_any_master_dtype_goes_with_any_compute_dtype(rank, world, master, compute):
    twins = Twins(lambda: Stack().to(master), rank, world)
    twins.shard(*Stack.UNITS, mp_policy=MixedPrecisionPolicy(compute)).train()


@on_ranks(1, 3)
@pytest.mark.parametrize("compute", [BF16, FP16], ids=dtype_id)
def test_gathering_rounds_as_torch_does(rank, world, compute):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    subnormals = [2**-24, 2**-25, 3 * 2**-25, 2**-130, 2**-134, 3 * 2**-134]
    extremes = [65519.0, 65520.0, 3.4e38, torch.inf, torch.nan]
    values = torch.tensor(ties + subnormals + extremes)
    weight = torch.stack([values, -values], dim=1).repeat(1, 20)

    def build():
        layer = nn.Linear(40, len(weight), bias=False)
        layer.weight.data.copy_(weight)
        return layer

    model = Twins(build, rank, world).shard("", mp_policy=MixedPrecisionPolicy(compute)).model
    model.unshard()
    assert_same(model.weight, weight.to(compute))
