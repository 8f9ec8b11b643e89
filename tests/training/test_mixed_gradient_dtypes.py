"""One unit whose gradients arrive in several dtypes."""

import warnings

import pytest
import torch
import torch.distributed.fsdp
from oracle import BF16, FP16, FP32, FP64, Descent, Twins, assert_same, batch, score, whole_of
from ranks import on_ranks
from torch import nn
from toys import MIXED, assert_gradient, dictate, dictated, dtype_id, rows

from fsdpc import MixedPrecisionPolicy


class Recast(nn.Module):
    """Runs its second layer in fp32, whatever dtype the layer was in."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(128, 128, bias=False)
        self.second = nn.Linear(128, 128, bias=False)

    def forward(self, x):
        x = self.first(x)
        dtype = self.second.weight.dtype
        self.second.to(FP32)
        x = self.second(x.to(FP32))
        self.second.to(dtype)
        return x


def recast_loss(model, rank, index):
    return score(model(batch(rank, index, (4, 128), BF16).requires_grad_()))


def hook_layers(model):
    """Put a full backward hook on each layer; the list gets the dtype of each output gradient."""
    dtypes = []
    for layer in model.children():
        layer.register_full_backward_hook(lambda _, __, grads: dtypes.append(grads[0].dtype))
    return dtypes


def recast_twins(rank, world, **options):
    twins = Twins(Recast, rank, world).shard("", **options)
    twins.oracle.rules["second.weight"].recast = FP32
    return twins


@on_ranks(2)
def test_fsdp2_refuses_a_layer_recast_in_forward_or_computes_with_stale_weights(rank, world):
    warnings.simplefilter("ignore")  # torch's own
    model, used = Recast(), []
    hook_layers(model)
    model.second.register_forward_pre_hook(lambda m, _: used.append(m.weight.data.clone()))
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=FP32)
    torch.distributed.fsdp.fully_shard(model, mp_policy=policy)
    try:
        recast_loss(model, rank, 0).backward()
    except AssertionError as error:  # up to torch 2.14
        assert "expects uniform gradient dtype" in str(error)
        return
    Descent(model.parameters()).step()
    present = whole_of(model.second.weight).to(BF16).float()
    recast_loss(model, rank, 1)
    assert not torch.equal(present, used[0])
    assert torch.equal(used[1], used[0]), "FSDP2 now gets this right, so correct the README"


@on_ranks(1, 2, 3, 4)
def test_a_layer_recast_in_forward_trains_with_its_fp32_gradient(rank, world):
    twins = recast_twins(rank, world, mp_policy=MIXED)
    hooked = hook_layers(twins.model)
    for _ in range(4):
        twins.backward(recast_loss)
        gradient = twins.shards["second.weight"].grad.to_local()
        assert (gradient != gradient.to(BF16)).float().mean() > 0.99
        twins.step()
    assert hooked == [FP32, BF16] * 4


@on_ranks(1, 2)
@pytest.mark.parametrize("reshard", [True, False])
def test_a_recast_layer_computes_with_the_updated_weights(rank, world, reshard):
    twins = recast_twins(rank, world, mp_policy=MIXED, reshard_after_forward=reshard)
    used = []
    twins.model.second.register_forward_pre_hook(lambda m, _: used.append(m.weight.data.clone()))
    for _ in range(3):
        twins.backward(recast_loss)
        assert_same(used[-1], twins.oracle.model.second.weight.to(BF16).float())
        twins.step()
    assert not torch.equal(used[0], used[1])
    assert not torch.equal(used[1], used[2])


@on_ranks(2, 3)
def test_a_recast_layer_accumulates_without_sync(rank, world):
    recast_twins(rank, world, mp_policy=MIXED).train(recast_loss, microbatches=3)


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("reduce", [FP64, FP32, BF16], ids=dtype_id)
def test_gradient_dtypes_may_differ_by_parameter_rank_and_step(rank, world, reduce):
    dtypes = [BF16, FP32, FP16, FP64]

    def gradients(rank, index):
        return [
            batch(rank, 3 * index + i, (5, 9), dtypes[(rank + index + i) % 4]) for i in range(3)
        ]

    twins = Twins(dictated((5, 9), FP32, FP32, FP64), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16, reduce))
    twins.train(dictate(gradients), steps=4)


@on_ranks(1, 2)
@pytest.mark.parametrize("microbatches", [1, 2])
def test_without_a_reduce_dtype_an_fp32_gradient_keeps_its_precision(rank, world, microbatches):
    twins = recast_twins(rank, world, mp_policy=MixedPrecisionPolicy(BF16))
    twins.train(recast_loss, steps=2, microbatches=microbatches)
    twins.backward(recast_loss)
    gradient = twins.shards["second.weight"].grad.to_local()
    assert (gradient != gradient.to(BF16)).float().mean() > 0.99


@on_ranks(2, 4)
def test_one_ranks_wide_gradient_does_not_widen_the_reduction(rank, world):
    twins = Twins(dictated((4, 1), FP32), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16, BF16))
    wide, zero = rows([1 + 2**-12], FP32), rows([0], BF16)
    twins.backward(dictate(lambda rank, _: [zero if rank else wide]))
    assert_gradient(twins, [1 / world])
