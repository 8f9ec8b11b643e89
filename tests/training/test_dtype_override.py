"""`param_dtype_override_fn`: a compute dtype for single parameters."""

import pytest
import torch
import torch.distributed.fsdp
from meshes import AllGather, ReduceScatter
from oracle import BF16, FP16, FP32, Twins
from ranks import on_ranks
from torch import nn
from toys import dtype_id, mlp, watch

from fsdpc import MixedPrecisionPolicy


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.expert = nn.Linear(8, 1), mlp()
        self.steps = nn.Parameter(torch.arange(3), requires_grad=False)

    def forward(self, x):
        return self.router(x.to(self.router.weight.dtype)).sigmoid() * self.expert(x)


def routed(rank, world, reduce, dtype=FP32):
    twins = Twins(Routed, rank, world)
    kept, asked = set(twins.model.router.parameters()), []

    def override(param):
        asked.append(param)
        return dtype if param in kept else None if param.is_floating_point() else param.dtype

    originals = list(twins.model.parameters())
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16, reduce, param_dtype_override_fn=override))
    assert list(map(id, asked)) == list(map(id, originals))
    twins.oracle.rules["steps"].compute = torch.int64
    for name in "router.weight", "router.bias":
        twins.oracle.rules[name].compute = dtype
    return twins


@pytest.mark.slow
@pytest.mark.parametrize("reduce, dtype", [(FP32, FP32), (None, FP32), (None, FP16)], ids=dtype_id)
@on_ranks(1, 3)
def test_a_router_computes_in_a_dtype_of_its_own(rank, world, reduce, dtype):
    twins = routed(rank, world, reduce, dtype)
    router, expert = watch(twins.model.router), watch(twins.model.expert[0])
    twins.train(steps=2, microbatches=2)
    assert (router["weight"], expert["weight"]) == (dtype, BF16)


@on_ranks(2)
def test_an_override_costs_no_collective(rank, world):
    twins = routed(rank, world, FP32)
    twins.model.set_custom_all_gather(gather := AllGather())
    twins.model.set_custom_reduce_scatter(reduce := ReduceScatter())
    twins.backward()
    assert (len(gather.calls), len(reduce.calls)) == (1, 1)


@on_ranks(2)
def test_torchs_own_policies_are_taken_as_ours(rank, world):
    torchs = torch.distributed.fsdp
    policy = torchs.MixedPrecisionPolicy(BF16, FP32, FP16)
    twins = Twins(mlp, rank, world)
    twins.shard("", mp_policy=policy, offload_policy=torchs.OffloadPolicy())
    twins.train(steps=2)
