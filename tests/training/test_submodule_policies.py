"""A policy for each unit, and the casts at a unit's inputs and outputs."""

import pytest
import torch
from oracle import BF16, FP16, FP32, FP64, Twins, assert_same, batch, score
from ranks import on_ranks
from torch import nn
from toys import Stack, dtype_id, watch

from fsdpc import MixedPrecisionPolicy

cast_or_not = pytest.mark.parametrize("cast", [True, False], ids=["cast", "uncast"])


class Tolerant(nn.Linear):
    """A layer that takes inputs of any dtype, and keeps what it was last given."""

    def __init__(self):
        super().__init__(8, 8)
        self.received = None

    def forward(self, x, shift=None, **others):
        self.received = {"x": x.detach(), "shift": shift, **others}
        y = super().forward(x.to(self.weight.dtype))
        return y if shift is None else y + shift.to(y.dtype)


class Parent(nn.Module):
    """Gives its child a tensor that is not among its own arguments."""

    def __init__(self):
        super().__init__()
        self.own = Tolerant()
        self.child = Tolerant()

    def forward(self, x):
        return self.child(self.own(x), batch(0, 99))


@on_ranks(1, 2, 3)
@pytest.mark.parametrize(("outer", "inner"), [(FP32, FP16), (FP16, FP32)], ids=dtype_id)
def test_one_child_computes_in_another_dtype(rank, world, outer, inner):
    twins = Twins(Stack, rank, world)
    twins.shard("second", mp_policy=MixedPrecisionPolicy(inner, output_dtype=outer))
    twins.shard("", mp_policy=MixedPrecisionPolicy(outer))
    model = twins.model
    seen = [watch(layer) for layer in (model.first[0], model.second[0], model.head)]
    twins.train()
    assert [set(dtypes.values()) for dtypes in seen] == [{outer}, {inner}, {outer}]


@on_ranks(2, 4)
def test_each_unit_reduces_in_its_own_dtype(rank, world):
    twins = Twins(Stack, rank, world)
    twins.shard("first", mp_policy=MixedPrecisionPolicy(FP32, BF16))
    twins.shard("second", mp_policy=MixedPrecisionPolicy(FP32, FP16))
    twins.shard("")
    twins.backward()
    for name, want in ("first.0", [BF16]), ("second.0", [FP16]), ("head", []):
        gradient = twins.shards[f"{name}.weight"].grad.full_tensor()
        fits = [dtype for dtype in (BF16, FP16) if (gradient.to(dtype) == gradient).all()]
        assert fits[:1] == want, name


@on_ranks(2)
def test_a_child_without_a_policy_does_not_inherit_its_parents(rank, world):
    twins = Twins(Parent, rank, world).shard("child")
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16))
    seen = watch(twins.model.child)
    twins.train()
    assert seen == {"input": BF16, "weight": FP32, "output": FP32}


@on_ranks(2)
@cast_or_not
def test_floating_point_inputs_are_cast_wherever_they_are(rank, world, cast):
    policy = MixedPrecisionPolicy(BF16, cast_forward_inputs=cast)
    model = Twins(Tolerant, rank, world).shard("", mp_policy=policy).model
    x, wide, ids, mask = (
        batch(rank, 0),
        batch(rank, 1, dtype=FP64),
        torch.arange(3),
        torch.eye(2) > 0,
    )
    model(x, shift=wide, nested={"list": [x, (wide, ids)]}, mask=mask, scale=0.1)
    if cast:
        x, wide = x.to(BF16), wide.to(BF16)
    want = {"x": x, "shift": wide, "nested": {"list": [x, (wide, ids)]}, "mask": mask, "scale": 0.1}
    assert_same(model.received, want, "inputs")


@on_ranks(1, 2)
@cast_or_not
def test_an_input_gets_its_gradient_in_its_own_dtype(rank, world, cast):
    twins = Twins(Tolerant, rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(FP16, cast_forward_inputs=cast))
    inputs = [batch(rank, 0).requires_grad_() for _ in range(2)]
    for model, x in zip((twins.model, twins.oracle.replica(rank)), inputs, strict=True):
        score(model(x)).backward()
    assert inputs[0].grad.dtype == FP32
    assert_same(inputs[0].grad, inputs[1].grad)


@on_ranks(1, 2)
@cast_or_not
def test_a_child_casts_inputs_that_bypass_its_parents_arguments(rank, world, cast):
    twins = Twins(Parent, rank, world)
    twins.shard("child", mp_policy=MixedPrecisionPolicy(FP16, cast_forward_inputs=cast))
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16))
    twins.train()
    received = twins.model.child.received
    assert twins.model.own.received["x"].dtype == BF16
    assert received["x"].dtype == (FP16 if cast else BF16)
    assert_same(received["shift"], batch(0, 99).to(FP16 if cast else FP32))


@on_ranks(2)
@pytest.mark.parametrize(
    ("compute", "output"), [(BF16, None), (BF16, FP32), (FP16, BF16), (None, FP16)], ids=dtype_id
)
def test_output_dtype_casts_the_output_only(rank, world, compute, output):
    twins = Twins(Stack, rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(compute, output_dtype=output))
    seen = watch(twins.model.head)
    twins.train()
    assert seen["output"] == (compute or FP32)
    assert twins.model(batch(rank, 0)).dtype == (output or compute)


@on_ranks(2)
def test_output_dtype_reaches_nested_outputs_and_spares_integers(rank, world):
    class Classifier(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return {"logits": y, "rest": (y.argmax(-1), [y.softmax(-1)])}

    twins = Twins(lambda: Classifier(8, 5), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16, FP32, FP32))
    twins.train(lambda model, rank, index: score(model(batch(rank, index))["rest"][1][0]))
    output = twins.model(batch(rank, 0))
    assert_same(output, twins.oracle.replica(rank)(batch(rank, 0)), "output")
    labels, (probabilities,) = output["rest"]
    assert (output["logits"].dtype, labels.dtype, probabilities.dtype) == (FP32, torch.int64, FP32)
