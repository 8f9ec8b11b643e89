"""LayerNorm and BatchNorm in low-precision models."""

import functools

import pytest
import torch
from oracle import BF16, FP16, FP32, Twins, assert_same, batch, score
from ranks import on_ranks
from torch import nn
from toys import MIXED, dtype_id, watch

from fsdpc import MixedPrecisionPolicy

each_norm = pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d])
each_batch_norm = pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.BatchNorm2d])


class Normed(nn.Module):
    def __init__(self, norm, **options):
        super().__init__()
        images = norm is nn.BatchNorm2d
        layer = functools.partial(nn.Conv2d, kernel_size=2) if images else nn.Linear
        self.input_shape = (3, 8, 4, 4) if images else (6, 8)
        self.before = layer(8, 7)
        self.norm = norm(7, **options)
        self.after = layer(7, 5)
        for p in self.norm.parameters():  # ones and zeros are the same in every dtype
            nn.init.uniform_(p, 0.5, 1.5)

    def forward(self, x):
        return self.after(self.norm(self.before(x)).tanh())


def loss(model, rank, index):
    return score(model(batch(rank, index, model.input_shape)))


def expect_norm_in(twins, dtype):
    for name in "norm.weight", "norm.bias":
        twins.oracle.rules[name].compute = dtype


def train_and_evaluate(twins):
    """Check training, this rank's running statistics and evaluation; return the norm's dtypes."""
    seen = watch(twins.model.norm)
    twins.train(loss)
    replica = twins.oracle.replica(twins.rank)
    assert_same(dict(twins.model.named_buffers()), dict(replica.named_buffers()), "buffers")
    with torch.no_grad():
        assert_same(*(loss(model.eval(), twins.rank, 9) for model in (twins.model, replica)))
    return seen


@on_ranks(1, 2)
@pytest.mark.parametrize("compute", [BF16, FP16], ids=dtype_id)
def test_layer_norm_follows_its_unit(rank, world, compute):
    twins = Twins(lambda: Normed(nn.LayerNorm), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(compute, FP32))
    assert set(train_and_evaluate(twins).values()) == {compute}


@on_ranks(1, 3)
@each_batch_norm
@pytest.mark.parametrize(
    ("compute", "reduce"), [(BF16, FP32), (BF16, None), (FP16, None)], ids=dtype_id
)
def test_batch_norm_stays_fp32_inside_a_16_bit_unit(rank, world, norm, compute, reduce):
    twins = Twins(lambda: Normed(norm), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(compute, reduce))
    expect_norm_in(twins, FP32)
    assert train_and_evaluate(twins) == {"input": compute, "weight": FP32, "output": compute}
    assert twins.model.norm.running_var.dtype == FP32


@on_ranks(1, 2)
@each_norm
@pytest.mark.parametrize("compute", [BF16, FP16], ids=dtype_id)
def test_a_norm_may_be_an_fp32_unit_of_its_own(rank, world, norm, compute):
    twins = Twins(lambda: Normed(norm), rank, world)
    twins.shard("norm", mp_policy=MixedPrecisionPolicy(FP32, output_dtype=compute))
    twins.shard("", mp_policy=MixedPrecisionPolicy(compute))
    seen_after = watch(twins.model.after)
    assert set(train_and_evaluate(twins).values()) == {FP32}
    assert set(seen_after.values()) == {compute}


@on_ranks(2)
@each_norm
def test_a_norm_in_a_model_stored_in_bf16(rank, world, norm):
    twins = Twins(lambda: Normed(norm).to(BF16), rank, world).shard("", mp_policy=MIXED)
    assert set(train_and_evaluate(twins).values()) == {BF16}


@on_ranks(2)
@each_batch_norm
def test_batch_norm_without_running_statistics_follows_its_unit(rank, world, norm):
    twins = Twins(lambda: Normed(norm, track_running_stats=False), rank, world)
    twins.shard("", mp_policy=MIXED)
    assert set(train_and_evaluate(twins).values()) == {BF16}


@on_ranks(2)
def test_batch_norm_follows_statistics_cast_between_sharding_and_first_use(rank, world):
    twins = Twins(lambda: Normed(nn.BatchNorm1d), rank, world).shard("", mp_policy=MIXED)
    for model in twins.model, *twins.oracle.replicas:
        model.norm.running_mean = model.norm.running_mean.to(BF16)
        model.norm.running_var = model.norm.running_var.to(BF16)
    assert set(train_and_evaluate(twins).values()) == {BF16}


@on_ranks(2)
def test_buffers_are_never_cast(rank, world):
    twins = Twins(lambda: Normed(nn.LayerNorm), rank, world)
    twins.model.register_buffer("table", batch(0, 0))
    twins.shard("", mp_policy=MIXED)
    seen = []
    twins.model.after.register_forward_pre_hook(lambda *_: seen.append(twins.model.table))
    twins.backward(loss)
    assert_same([*seen, twins.model.table], [batch(0, 0)] * 2, "buffer")
