"""Sharding parameters that are DTensors already: tensor parallelism, and `dp_mesh_dims`."""

import functools

import pytest
import torch
from features import FSDP2_FOLLOWS_GRAD_DTYPE, needs_fsdp2_with_mesh_dims, needs_mesh_per_parameter
from meshes import assert_trains_like_fsdp2, mesh_of, one_backward
from oracle import BF16, FP32, FP32_ROUNDING, assert_same, batch, batch_loss, score
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_common as torchs
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from toys import Stack, mlp

import fsdpc


def parallel_stack(library, data, tensor, hidden=12, mixed=False, **options):
    """The blocks are tensor-parallel, and the head is plain."""
    model = Stack()
    model.first, model.second = mlp(hidden=hidden), mlp(hidden=hidden)
    policy = library.MixedPrecisionPolicy(BF16 if mixed else None, FP32)
    for block in model.first, model.second:
        plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
        parallelize_module(block, tensor, plan)
        library.fully_shard(block, mesh=data, mp_policy=policy, **options)
    return library.fully_shard(model, mesh=data, mp_policy=policy)


def accumulate(model, rank, step):
    for last in False, True:
        model.set_requires_gradient_sync(last)
        loss = one_backward(model, rank, 2 * step + last)
    return loss


@pytest.mark.slow
@on_ranks(4)
def test_sharding_on_tensor_parallelism_agrees_with_fsdp2(rank, world):
    mesh = mesh_of(data=2, tensor=2)
    build = functools.partial(parallel_stack, data=mesh["data"], tensor=mesh["tensor"])
    for options in [
        {"hidden": 10, "mixed": True},  # five rows for two ranks
        {"hidden": 7, "reshard_after_forward": False},
        {"shard_placement_fn": lambda p: Shard(-1)},
    ]:
        assert_trains_like_fsdp2(functools.partial(build, **options), rank // 2, accumulate)


@pytest.mark.slow
@on_ranks(4)
def test_tensor_parallel_shards_join_up_to_the_plain_models_gradients(rank, world):
    mesh = mesh_of(data=2, tensor=2)
    torch.manual_seed(0)
    model = parallel_stack(fsdpc, mesh["data"], mesh["tensor"])
    plain = Stack()
    plain.first, plain.second = mlp(hidden=12), mlp(hidden=12)
    for parameters in plain.state_dict(), {k: v + 1 / 8 for k, v in plain.state_dict().items()}:
        for each in model, plain:
            each.load_state_dict(parameters)
            each.zero_grad()
        one_backward(model, rank // 2, 0)
        (sum(batch_loss(plain, r, 0) for r in range(2)) / 2).backward()
        for name, p in plain.named_parameters():
            assert_same(model.get_parameter(name).grad.full_tensor(), p.grad, name, FP32_ROUNDING)


@pytest.mark.slow
@on_ranks(8)
def test_tensor_parallelism_goes_with_replicas(rank, world):
    mesh = mesh_of(replicas=2, shards=2, tensor=2)
    data, tensor = mesh["replicas", "shards"], mesh["tensor"]
    build = functools.partial(parallel_stack, data=data, tensor=tensor, hidden=10, mixed=True)
    assert_trains_like_fsdp2(build, rank // 2, accumulate)


@on_ranks(4)
def test_a_sequence_parallel_norm_sums_its_gradient_over_the_sequence(rank, world):
    mesh = mesh_of(data=2, tensor=2)

    def build(library):
        model = nn.Sequential(nn.LayerNorm(8), *mlp(hidden=12))
        plan = {
            "0": SequenceParallel(sequence_dim=0),
            "1": ColwiseParallel(input_layouts=Shard(0)),
            "3": RowwiseParallel(output_layouts=Shard(0)),
        }
        return library.fully_shard(
            parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"]
        )

    assert_trains_like_fsdp2(build, rank, accumulate)


@pytest.mark.slow
@on_ranks(4)
def test_units_may_pass_unevenly_sharded_dtensors_to_each_other(rank, world):
    mesh = mesh_of(data=2, tensor=2)

    def build(library):
        model = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))
        # An older FSDP2 sums a norm's gradient over the tensor-parallel ranks in the compute dtype.
        policy = library.MixedPrecisionPolicy(
            BF16 if FSDP2_FOLLOWS_GRAD_DTYPE else FP32, FP32, FP32
        )
        for layer in model:
            parallelize_module(layer, mesh["tensor"], SequenceParallel(sequence_dim=0))
            library.fully_shard(layer, mesh=mesh["data"], mp_policy=policy)
        return library.fully_shard(model, mesh=mesh["data"])

    def backward(model, rank, step):
        x = distribute_tensor(batch(rank, step, (5, 8)), mesh["tensor"], [Shard(0)])
        loss = score(model(x).to_local())
        loss.backward()
        return loss

    assert_trains_like_fsdp2(build, rank // 2, backward)


def placed(mesh, on_data, on_tensor):
    return [on_tensor if name == "tensor" else on_data for name in mesh.mesh_dim_names]


@pytest.mark.slow
@needs_fsdp2_with_mesh_dims
@on_ranks(4)
def test_dp_mesh_dims_serves_a_model_that_computes_on_dtensors(rank, world):
    mesh = mesh_of(data=2, tensor=2)
    rows = placed(mesh, Shard(0), Replicate())

    def build(library):
        model = nn.Linear(8, 12)
        for key, p in model.named_parameters():
            cut = distribute_tensor(p.detach(), mesh, placed(mesh, Replicate(), Shard(0)))
            setattr(model, key, nn.Parameter(cut))
        dims = library.DataParallelMeshDims(shard="data")
        return library.fully_shard(model, mesh=mesh, dp_mesh_dims=dims)

    def backward(model, rank, step):
        output = model(DTensor.from_local(batch(rank, step), mesh, rows))
        loss = score(output.redistribute(placements=rows).to_local())
        loss.backward()
        return loss

    assert_trains_like_fsdp2(build, rank // 2, backward)


class OnWholeMesh(nn.Module):
    """It computes on local tensors: DTensor takes a minute to plan a product on four dimensions."""

    def __init__(self, mesh):
        super().__init__()
        for key, shape, cut in [
            ("scale", (8,), Replicate()),
            ("up", (10, 8), Shard(0)),
            ("down", (7, 10), Shard(1)),
        ]:
            value = distribute_tensor(torch.randn(shape), mesh, placed(mesh, Replicate(), cut))
            setattr(self, key, nn.Parameter(value))

    def forward(self, x):
        scale, up, down = (
            p.to_local(grad_placements=[Partial() if c.is_replicate() else c for c in p.placements])
            for p in self.parameters()
        )
        return (x * scale @ up.T).tanh() @ down.T


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes, dims",
    [
        ({"a": 2, "tensor": 2}, {"replicate": "a"}),
        ({"tensor": 2, "a": 2}, {"shard": "a"}),
        ({"a": 2, "b": 2}, {"shard": "b", "replicate": "a"}),
        ({"a": 2, "b": 2}, {"shard": ("a", "b")}),
        ({"a": 1, "b": 2, "c": 1, "tensor": 2}, {"shard": ("b", "c"), "replicate": "a"}),
        ({"a": 2, "b": 1, "c": 2}, {"shard": "c", "replicate": ("a", "b")}),
    ],
    ids="-".join,
)
@needs_fsdp2_with_mesh_dims
@on_ranks(4)
def test_dp_mesh_dims_agrees_with_fsdp2(rank, world, sizes, dims):
    mesh = mesh_of(**sizes)

    def build(library):
        named = library.DataParallelMeshDims(**dims)
        return library.fully_shard(OnWholeMesh(mesh), mesh=mesh, dp_mesh_dims=named)

    assert_trains_like_fsdp2(build, rank, accumulate if mesh.ndim == 2 else one_backward)


@needs_fsdp2_with_mesh_dims
@needs_mesh_per_parameter
@on_ranks(4)
def test_dp_mesh_dims_goes_with_a_mesh_per_parameter(rank, world):
    dense, sparse = mesh_of(a=2, b=2), mesh_of(c=2, tensor=2)

    def build(library):
        model = nn.Sequential(OnWholeMesh(dense), nn.ConstantPad1d((0, 1), 1), OnWholeMesh(sparse))
        dims = library.DataParallelMeshDims
        info = torchs.FSDPMeshInfo(sparse["c"], 0, dp_mesh_dims=dims(shard="c"), spmd_mesh=sparse)

        def place(p):
            return torchs.ShardPlacementResult(None, info) if p.device_mesh is sparse else None

        options = {"dp_mesh_dims": dims(shard=("a", "b")), "shard_placement_fn": place}
        return library.fully_shard(model, mesh=dense, **options)

    assert_trains_like_fsdp2(build, rank)


@pytest.mark.slow
@needs_fsdp2_with_mesh_dims
@on_ranks(4)
def test_dtensor_parameters_can_be_resharded_to_neighbours(rank, world):
    mesh = mesh_of(data=4, tensor=1)

    def build(library):
        options = {"reshard_after_forward": 2 if library is fsdpc else True}  # FSDP2 refuses 2
        dims = library.DataParallelMeshDims(shard="data")
        return library.fully_shard(OnWholeMesh(mesh), mesh=mesh, dp_mesh_dims=dims, **options)

    assert_trains_like_fsdp2(build, rank)
