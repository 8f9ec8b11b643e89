"""Parameters that several modules share, and copies of sharded models."""

import copy
import gc

import pytest
import torch
from oracle import FP32_ROUNDING, Twins, assert_same, assert_shard_of, batch, batch_loss, score
from parts import Part, around, chain, nested, shows_shards
from ranks import on_ranks
from torch import nn
from toys import MIXED

from fsdpc import FSDPModule, fully_shard


def tie(model):
    model[2].b.weight = model[0].a.weight
    return model


def three(tied=True):
    model = nn.Sequential(Part(chain), Part(chain), Part(chain))
    return tie(model) if tied else model


@on_ranks(3)
def test_a_parameter_tied_across_units_stays_one_parameter(rank, world):
    for units in ["0"], ["2"], ["0", "1", "2"], ["2", "0"], ["0.a", "0", "2.b", "2"]:
        twins = Twins(three, rank, world).shard(*units, "", mp_policy=MIXED)
        twins.train(steps=2)
        assert twins.model[2].b.weight is twins.model[0].a.weight


@on_ranks(2)
def test_a_layer_may_belong_to_two_units(rank, world):
    def build():
        model = three(tied=False)
        model[2].a = model[0].a
        return model

    for units in ["0", "2"], ["0.a", "0", "2"], ["2"]:
        Twins(build, rank, world).shard(*units, "").train(steps=2)


@on_ranks(2)
def test_parameters_may_be_tied_after_sharding(rank, world):
    for steps_before in 0, 1:
        twins = Twins(lambda: three(tied=False), rank, world).shard("0", "2", "")
        twins.train(steps=steps_before)
        for model in twins.model, twins.oracle.model, *twins.oracle.replicas:
            tie(model)
        # In its first step, the two uses may still be averaged apart.
        batch_loss(twins.model, rank, 50).backward()
        twins.oracle.backward(batch_loss, 50)
        twins.check_gradients(FP32_ROUNDING)
        twins.model.zero_grad(), twins.oracle.model.zero_grad()
        twins.train(steps=2)


@on_ranks(2)
def test_ties_survive_loading_by_assignment_and_casts(rank, world):
    for units in [""], ["0", "2", ""]:
        twins = Twins(three, rank, world).shard(*units)
        backup, plain = twins.model.state_dict(), copy.deepcopy(twins.oracle.model)
        for state in {k: v / 2 for k, v in backup.items()}, backup:
            twins.model.load_state_dict(state, assign=True)
            scale = 1 if state is backup else 0.5
            twins.oracle.model.load_state_dict(
                {k: v * scale for k, v in plain.state_dict().items()}
            )
            assert twins.model[2].b.weight is twins.model[0].a.weight
            twins.shards = dict(twins.model.named_parameters())
            twins.train(steps=2)
        twins.model.half().float(), twins.oracle.model.half().float()
        twins.train(steps=2)


@on_ranks(2)
def test_two_models_may_share_a_parameter(rank, world):
    def build():
        return nn.ModuleList(three())

    def loss(model, rank, index):
        return score(model[index % 2 * 2](batch(rank, index)))

    twins = Twins(build, rank, world).shard("0", "2", reshard_after_forward=False)
    twins.oracle.add_unit("1", MIXED)
    twins.check_parameters = twins.check_gradients = lambda: None
    for _ in range(4):  # each loss is compared, and depends on the other model's last step
        twins.backward(loss)
        with torch.no_grad():
            twins.model[0](batch(rank, 0)), twins.model[2](batch(rank, 0))
        twins.step()


def evaluate(model):
    with torch.no_grad():
        model(batch(0, 99))


MOMENTS = [lambda m: None, evaluate, lambda m: m(batch(0, 99)), lambda m: m.unshard()]


@pytest.mark.parametrize("build", [lambda: three(tied=False), three], ids=["plain", "tied"])
@on_ranks(2)
def test_a_copy_taken_at_any_moment_trains_on_its_own(rank, world, build):
    for moment in MOMENTS:
        twins = Twins(build, rank, world).shard("0", "1", "2", "", mp_policy=MIXED)
        twins.model[1].set_gradient_divide_factor(5)
        twins.oracle.expect("1", factor=5)
        twins.train(steps=1)
        moment(twins.model)
        other = copy.copy(twins)
        other.model, other.oracle = copy.deepcopy(twins.model), copy.deepcopy(twins.oracle)
        other.shards = dict(other.model.named_parameters())
        assert isinstance(other.model[1], FSDPModule) and shows_shards(other.model)
        twins.train(steps=1)
        other.train(steps=2)
        twins.check_parameters()
        del twins
        gc.collect()
        other.train(steps=1)


@on_ranks(2)
def test_a_copy_of_an_inner_unit_is_a_model_of_its_own(rank, world):
    twins = Twins(three, rank, world).shard("0", "1", "2", "")
    twins.train(steps=1)
    for name in "1", "2":  # the root holds a parameter of the second
        block = copy.deepcopy(twins.model.get_submodule(name))
        plain = copy.deepcopy(twins.oracle.model.get_submodule(name))
        twins.train(steps=1)
        batch_loss(block, rank, 0).backward()
        (sum(batch_loss(plain, r, 0) for r in range(world)) / world).backward()
        for got, want in zip(block.parameters(), plain.parameters(), strict=True):
            assert_shard_of(got.grad, want.grad, name, FP32_ROUNDING)


@on_ranks(2)
def test_a_model_whose_head_was_replaced_trains_and_may_be_copied(rank, world):
    twins = nested(rank, world)
    twins.train(steps=1)
    head = nn.Linear(8, 3)
    for model in twins.model, twins.oracle.model, *twins.oracle.replicas:
        model.b = copy.deepcopy(head)
    twins.shard("b").train(steps=1)
    twins.model = copy.deepcopy(twins.model)
    twins.shard().train(steps=1)


@on_ranks(3)
def test_parameters_may_have_any_memory_format(rank, world):
    def build():
        model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.Conv2d(4, 2, 1))
        model[0].to(memory_format=torch.channels_last)
        model[1].bias = nn.Parameter(torch.ones(1).expand(2))
        model[0].bias = nn.Parameter(torch.randn(9)[1::2])
        return model.double()

    def loss(model, rank):
        return score(model(batch(rank, 0, (2, 2, 3, 3), torch.float64)))

    torch.manual_seed(0)
    plain = build()
    model = fully_shard(copy.deepcopy(plain))
    for _ in range(2):
        loss(model, rank).backward()
        (sum(loss(plain, r) for r in range(world)) / world).backward()
        for got, want in zip(model.parameters(), plain.parameters(), strict=True):
            assert_shard_of(got, want)
            assert_shard_of(got.grad, want.grad, tolerance=1e-12)  # the kernels differ
        model.to(memory_format=torch.channels_last)


@on_ranks(2)
def test_a_copy_of_an_inner_layer_holds_shards_and_may_be_sharded(rank, world):
    twins = nested(rank, world, outer=around)
    for moment in MOMENTS[:2]:
        moment(twins.model)
        twins.model.reshard()
        layer, plain = copy.deepcopy(twins.model.b), copy.deepcopy(twins.oracle.model.b)
        twins.train(steps=1)
        assert_shard_of(layer.state_dict()["weight"], plain.weight)
    evaluate(twins.model)
    layer = copy.deepcopy(twins.model.b)
    layer.weight, layer.bias = plain.weight, plain.bias
    assert_same(fully_shard(layer)(batch(rank, 0)), plain(batch(rank, 0)))
