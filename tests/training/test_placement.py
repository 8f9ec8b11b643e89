"""Where shards live: another dimension, another mesh, host memory, and a smaller group."""

import pytest
import torch
from features import needs_mesh_per_parameter
from meshes import assert_trains_like_fsdp2, mesh_of
from oracle import BF16, FP32, CloseTwins, Twins, assert_same, batch, batch_loss
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_common as torchs
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from toys import MIXED, Stack, dictate, dictated, gathered_units

from fsdpc import CPUOffloadPolicy, MixedPrecisionPolicy


@on_ranks(1, 2, 3)
def test_any_dimension_can_be_sharded_evenly_or_not(rank, world):
    shape = (4, 5, 2)
    loss = dictate(lambda r, i: [batch(r, i, shape, BF16), batch(r, i + 9, shape) if r else None])
    for dim in 0, 1, 2, -2:
        twins = CloseTwins(dictated(shape, FP32, FP32), rank, world)
        twins.shard("", mp_policy=MIXED, shard_placement_fn=lambda p, dim=dim: Shard(dim))
        assert {p.placements for p in twins.shards.values()} == {(Shard(dim % 3),)}
        twins.train(loss, steps=1, microbatches=2, set_to_none=False)
        twins.backward(loss)


def largest_dimension(p):
    return Shard(max(range(p.ndim), key=p.size)) if p.ndim > 1 else None


@pytest.mark.slow
@on_ranks(2)
def test_a_model_on_the_meta_device_can_be_sharded_on_its_largest_dimensions(rank, world):
    twins = CloseTwins(Stack, rank, world)
    twins.model.to("meta")
    twins.shard(*Stack.UNITS, shard_placement_fn=largest_dimension)
    twins.model.to_empty(device=torch.get_default_device())
    twins.model.load_state_dict(twins.oracle.model.state_dict())
    twins.shards = dict(twins.model.named_parameters())
    assert twins.shards["first.2.weight"].placements == (Shard(1),)
    twins.train(steps=2)


class Mixture(nn.Module):
    """Each rank of the mesh `experts` holds some of the experts, and runs only those."""

    def __init__(self, experts):
        super().__init__()
        self.router = nn.Linear(8, 8)
        self.experts = nn.Parameter(distribute_tensor(torch.randn(2, 8, 6), experts, [Shard(0)]))

    def forward(self, x):
        return self.router(x) @ self.experts.to_local()


def sharded_mixture(library, dense, sparse, **options):
    model = nn.Sequential(Mixture(sparse["experts"]))
    info = torchs.FSDPMeshInfo(sparse["shards"], shard_mesh_dim=0)

    def place(p):
        return torchs.ShardPlacementResult(Shard(1), info) if p.ndim == 3 else None

    library.fully_shard(model[0], mesh=dense, shard_placement_fn=place, **options)
    return library.fully_shard(model, mesh=dense)


@pytest.mark.slow
@needs_mesh_per_parameter
@on_ranks(4)
def test_experts_can_have_a_mesh_of_their_own_within_a_unit(rank, world):
    dense, sparse = mesh_of(data=4), mesh_of(shards=2, experts=2)

    def plain(library):
        return sharded_mixture(library, dense, sparse)

    def tuned(library):
        policy = library.MixedPrecisionPolicy(BF16, FP32)
        model = sharded_mixture(library, dense, sparse, mp_policy=policy, reshard_after_forward=2)
        model[0].set_gradient_divide_factor(8)
        model[0].set_force_sum_reduction_for_comms(True)
        model[0].set_allocate_memory_from_process_group_for_comm(True)
        model.set_separate_reduce_scatter_group()
        return model

    assert_trains_like_fsdp2(tuned, rank)
    model = assert_trains_like_fsdp2(plain, rank)
    with pytest.raises(ValueError, match="several meshes"):
        model[0].set_all_reduce_hook(print)


@pytest.mark.slow
@needs_mesh_per_parameter
@on_ranks(4)
def test_a_parameters_own_mesh_may_replicate(rank, world):
    grid = mesh_of(replicas=2, shards=2)
    info = torchs.HSDPMeshInfo(grid, shard_mesh_dim=1, replicate_mesh_dim=0)

    def place(p):
        return torchs.ShardPlacementResult(None, info) if p.ndim == 1 else None

    twins = CloseTwins(Stack, rank, world).shard(*Stack.UNITS, shard_placement_fn=place)
    assert twins.shards["head.bias"].placements == (Replicate(), Shard(0))
    twins.train(steps=2, microbatches=2)


@pytest.mark.slow
@pytest.mark.parametrize("pin_memory", [False, True])
@on_ranks(1, 3)
def test_offloaded_shards_train_and_stay_in_host_memory(rank, world, pin_memory):
    if torch.get_default_device().type != "cpu":
        pytest.skip("the oracle compares tensors on one device")
    policy = MixedPrecisionPolicy(BF16)
    twins = Twins(Stack, rank, world)
    twins.shard(*Stack.UNITS, mp_policy=policy, offload_policy=CPUOffloadPolicy(pin_memory))
    twins.train(steps=2, microbatches=2, set_to_none=False)
    twins.model.load_state_dict({k: v.clone() for k, v in twins.model.state_dict().items()})
    twins.backward()
    twins.backward()


@on_ranks(2)
def test_offloading_agrees_with_fsdp2(rank, world):
    def build(library):
        model = Stack()
        for unit in Stack.UNITS:
            policy = library.CPUOffloadPolicy(pin_memory=False)
            library.fully_shard(model.get_submodule(unit), offload_policy=policy)
        return model

    model = assert_trains_like_fsdp2(build, rank)
    batch_loss(model, rank, 0).backward()
    assert all(p.to_local().is_cpu and p.grad.to_local().is_cpu for p in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 4])
@on_ranks(4)
def test_resharding_to_a_smaller_group_trains_alike(rank, world, size):
    twins = Twins(Stack, rank, world)
    twins.shard(*Stack.UNITS, mp_policy=MIXED, reshard_after_forward=size)
    twins.train(steps=2, microbatches=2)
    batch_loss(twins.model, rank, 0)  # a forward without backward, whose weights then go stale
    assert gathered_units(twins) == (set(Stack.UNITS) if size == 1 else set())
    twins.model.load_state_dict({k: v / 2 for k, v in twins.oracle.model.state_dict().items()})
    for p in twins.oracle.model.parameters():
        p.data /= 2
    twins.train(lambda model, r, i: batch_loss(model, r, i) + batch_loss(model, r, i + 9), steps=1)


@on_ranks(4)
def test_backward_after_resharding_to_neighbours_reads_their_copy(rank, world):
    torch.distributed.new_group([0, 3])  # so the neighbours belong to different numbers of groups
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, reshard_after_forward=2)
    twins.train(steps=1)
    unseen = [p.data.to_local().data for p in twins.shards.values()]
    loss = batch_loss(twins.model, rank, 0)
    for local in unseen:
        local.fill_(torch.nan)
    loss.backward()
    assert_same(loss, twins.oracle.backward(batch_loss, 0)[rank])
    twins.check_gradients()


@pytest.mark.slow
@on_ranks(8)
def test_each_half_of_a_job_can_reshard_to_neighbours(rank, world):
    mesh = mesh_of(shards=4, halves=2)["shards"]
    twins = CloseTwins(Stack, rank // 2, 4).shard(*Stack.UNITS, mesh=mesh, reshard_after_forward=2)
    twins.train(steps=2)


@pytest.mark.slow
@on_ranks(8)
def test_resharding_to_neighbours_goes_with_replicas(rank, world):
    twins = CloseTwins(Stack, rank, world)
    mesh = mesh_of(replicas=2, shards=4)
    twins.shard(
        *Stack.UNITS, mesh=mesh, reshard_after_forward=2, shard_placement_fn=largest_dimension
    )
    twins.train(steps=2)
