"""What fully_shard does to a model: units, shard layout and meshes."""

import pytest
import torch
import torch.distributed as dist
from oracle import Twins, assert_same, batch, batch_loss
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from toys import MIXED, Dictated, Stack, dictate, gathered_units, mlp

import fsdpc


@on_ranks(2)
def test_the_module_is_changed_in_place_and_keeps_its_class_and_names(rank, world):
    model = Stack()
    names = [name for name, _ in model.named_parameters()]
    assert fsdpc.fully_shard(model.first) is model.first
    assert fsdpc.fully_shard(model) is model
    assert isinstance(model, Stack)
    units = [name for name, m in model.named_modules() if isinstance(m, fsdpc.FSDPModule)]
    assert units == ["", "first"]
    assert [name for name, _ in model.named_parameters()] == names
    assert all(isinstance(p, nn.Parameter) and p.is_leaf for p in model.parameters())


@on_ranks(1, 2, 3, 4)
def test_uneven_and_empty_shards_have_the_layout_of_torch_chunk(rank, world):
    shapes = [(1,), (2, 3), (3, 1), (5, 2, 3), (6,), (7, 5), (9, 1, 2, 2), (12, 33)]
    twins = Twins(lambda: Dictated(*map(torch.randn, shapes)), rank, world).shard("")
    for shard, whole in zip(twins.model.parameters(), twins.oracle.model.parameters(), strict=True):
        chunks = whole.chunk(world)
        assert_same(shard.to_local(), chunks[rank] if rank < len(chunks) else whole[:0])
        assert_same(shard.full_tensor(), whole)
    twins.train(dictate(lambda rank, index: [batch(rank, index, shape) for shape in shapes]))


@on_ranks(2, 4)
def test_a_rank_may_hold_nothing_of_a_whole_unit(rank, world):
    twins = Twins(lambda: mlp(outputs=1), rank, world).shard("2", "", mp_policy=MIXED)
    assert sum(p.to_local().numel() for p in twins.model[2].parameters()) == (0 if rank else 12)
    twins.train()


@on_ranks(1, 3)
def test_a_parameter_may_have_no_elements(rank, world):
    shapes = [(0,), (4, 2), (0, 3), (3, 0)]
    twins = Twins(lambda: Dictated(*map(torch.randn, shapes)), rank, world).shard("")
    twins.train(dictate(lambda rank, index: [batch(rank, index, shape) for shape in shapes]))


@on_ranks(1, 3)
@pytest.mark.parametrize(
    "units",
    [
        ("",),
        ("first.0", "first", ""),
        ("first.0", "first.2", "first", "second", "head", ""),
        ("first", "second", "head"),
    ],
    ids=["root_only", "three_deep", "empty_parents", "no_root"],
)
def test_any_nesting_of_units_trains_alike(rank, world, units):
    twins = Twins(Stack, rank, world).shard(*units, mp_policy=MIXED)
    twins.train()
    assert not gathered_units(twins)


@on_ranks(2)
def test_a_parameter_tied_inside_a_unit_stays_one_parameter(rank, world):
    def build():
        model = Stack()
        model.second[0].weight = model.first[0].weight
        return model

    twins = Twins(build, rank, world).shard("", mp_policy=MIXED)
    twins.train()
    assert twins.model.second[0].weight is twins.model.first[0].weight


@on_ranks(1, 3)
def test_the_default_mesh_spans_every_rank(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    for p in twins.model.parameters():
        assert p.device_mesh.device_type == torch.get_default_device().type
        assert p.device_mesh.mesh.tolist() == list(range(world))
    twins.train()


@on_ranks(2)
def test_shards_live_on_the_given_mesh(rank, world):
    mesh = init_device_mesh(torch.get_default_device().type, (world,), mesh_dim_names=("data",))
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mesh=mesh)
    twins.backward()
    assert all(p.device_mesh == p.grad.device_mesh == mesh for p in twins.model.parameters())


@on_ranks(4)
@pytest.mark.parametrize("groups", [[[0, 2], [1, 3]], [[0], [1, 2, 3]]], ids=["2+2", "1+3"])
def test_a_mesh_may_cover_some_of_the_ranks(rank, world, groups):
    group, _ = dist.new_subgroups_by_enumeration(groups)
    mesh = DeviceMesh.from_group(group, torch.get_default_device().type)
    first = dist.get_global_rank(group, 0)  # gives each group its own data
    twins = Twins(Stack, group.rank(), group.size()).shard(*Stack.UNITS, mesh=mesh)
    twins.train(lambda model, rank, index: batch_loss(model, rank, 10 * first + index))


@on_ranks(2)
def test_two_models_train_side_by_side(rank, world):
    one = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    other = Twins(mlp, rank, world).shard("0", "")
    for index in range(3):
        losses = [batch_loss(twins.model, rank, index) for twins in (one, other)]
        sum(losses).backward()
        for twins in one, other:
            twins.oracle.backward(batch_loss, index)
            twins.check_gradients()
            twins.step()
