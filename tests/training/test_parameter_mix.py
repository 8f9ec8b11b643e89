"""Units whose parameters differ: in dtype, in being frozen, and in which ranks use them."""

import pytest
import torch
from oracle import BF16, FP16, FP32, FP64, Twins, assert_shard_of, batch, score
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
    rows,
)

from fsdpc import MixedPrecisionPolicy


def picking(picks):
    """A loss for Experts in which `picks(rank, index)` lists the experts to run."""
    return lambda model, rank, index: score(model(batch(rank, index), picks(rank, index)))


def with_gradient(twins):
    return {name for name, p in twins.shards.items() if p.grad is not None}


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("reduce", [FP32, None], ids=dtype_id)
def test_trainable_parameters_of_one_unit_keep_their_master_dtypes(rank, world, reduce):
    def build():
        model = Stack()
        model.first[0].to(BF16)
        model.second[0].to(FP16)
        model.head.weight.data = model.head.weight.data.to(FP64)
        return model

    twins = Twins(build, rank, world).shard("", mp_policy=MixedPrecisionPolicy(BF16, reduce))
    twins.train()
    assert {p.dtype for p in twins.model.parameters()} == {BF16, FP16, FP32, FP64}


@on_ranks(2, 4)
def test_without_a_policy_each_parameter_reduces_in_its_own_dtype(rank, world):
    twins = Twins(dictated((4, 4), *KEPT), rank, world).shard("")
    by_rank = [[LARGE] * 4, SMALL, [0] * 4, [0] * 4]
    twins.backward(dictate(lambda rank, _: [rows(by_rank[rank], dtype) for dtype in KEPT]))
    for i, kept in enumerate(KEPT.values()):
        assert_gradient(twins, [(LARGE + small) / world for small in kept], f"{i}.weight")


@on_ranks(2, 3, 4)
@pytest.mark.parametrize("widths", [(11, 11, 11, 11), (3, 11, 1, 20)], ids=["equal", "unequal"])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_ranks_may_use_different_parameters_of_a_unit(rank, world, widths, microbatches):
    twins = Twins(lambda: Experts(widths), rank, world).shard("", mp_policy=MIXED)
    twins.train(picking(lambda rank, index: [(rank + index) % 4]), microbatches=microbatches)


@on_ranks(2, 3)
def test_a_rank_that_uses_no_parameter_counts_as_zero(rank, world):
    twins = Twins(dictated((4, 1), FP32), rank, world).shard("")
    for user in range(world):
        twins.backward(dictate(lambda rank, _, user=user: [rows([6]) if rank == user else None]))
        assert_gradient(twins, [6 / world])
        twins.step()


@on_ranks(1, 2, 3)
def test_a_parameter_that_no_rank_used_keeps_no_gradient(rank, world):
    twins = Twins(Experts, rank, world).shard("", mp_policy=MIXED)
    for used in 0, 1, 0:
        twins.backward(picking(lambda *_, used=used: [used]))
        prefixes = ("stem", f"experts.{used}")
        assert with_gradient(twins) == {name for name in twins.shards if name.startswith(prefixes)}
        twins.step()


@on_ranks(2)
def test_an_unused_parameter_keeps_the_gradient_it_had(rank, world):
    twins = Twins(dictated((4, 1), FP32, FP32), rank, world).shard("")
    for gradients in [rows([1]), None], [None, rows([2])], [None, None]:
        twins.backward(dictate(lambda *_, gradients=gradients: gradients))
    assert_gradient(twins, [1], "0.weight")
    assert_gradient(twins, [2], "1.weight")


@on_ranks(1, 3)
@pytest.mark.parametrize(
    "frozen",
    [("first",), ("second",), ("head",), ("first", "second"), ("first.0.bias", "second.2.weight")],
    ids="+".join,
)
def test_frozen_parameters_get_no_gradient_and_do_not_move(rank, world, frozen):
    def build():
        model = Stack()
        for name, p in model.named_parameters():
            p.requires_grad_(not name.startswith(frozen))
        return model

    twins = Twins(build, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    twins.train()
    twins.backward()
    trainable = {name for name in twins.shards if not name.startswith(frozen)}
    assert with_gradient(twins) == trainable
    assert {name for name, p in twins.shards.items() if p.requires_grad} == trainable


@on_ranks(2)
def test_parameters_can_be_frozen_and_thawed_between_steps(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    for trainable in False, True, False:
        for model in twins.model, twins.oracle.model:
            model.second[0].requires_grad_(trainable)
        twins.backward()
        assert ("second.0.weight" in with_gradient(twins)) == trainable
        twins.step()


@on_ranks(2)
def test_a_frozen_bf16_base_shares_a_unit_with_fp32_parameters(rank, world):
    def build():
        model = Stack()
        model.second.to(BF16).requires_grad_(False)
        return model

    twins = Twins(build, rank, world).shard("", mp_policy=MIXED)
    base = twins.oracle.model.second[0].weight.clone()
    twins.train()
    assert_shard_of(twins.model.second[0].weight, base)


@on_ranks(1, 2)
def test_ignored_parameters_are_neither_sharded_cast_nor_reduced(rank, world):
    twins = Twins(dictated((4, 1), FP32, FP32), rank, world)
    ignored = twins.model[1].weight
    twins.shard("", mp_policy=MIXED, ignored_params={ignored})
    twins.model.unshard()
    assert (twins.model[0].weight.dtype, ignored.dtype) == (BF16, FP32)
    own = rows([rank + 2**-20])
    dictate(lambda *_: [rows([2 * rank], BF16), own])(twins.model, rank, 0).backward()
    assert_gradient(twins, [world - 1])
    assert twins.model[1].weight is ignored
    assert type(ignored) is torch.nn.Parameter
    assert torch.equal(ignored.grad, own)
