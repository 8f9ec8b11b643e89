"""Plain parameters with `spmd_types` annotations, as torchtitan has them."""

import copy

import pytest
import spmd_types as spmd
import torch
from meshes import mesh_of
from oracle import FP32_ROUNDING, assert_same, batch, score
from ranks import on_ranks
from spmd_types.checker import typecheck
from torch import nn
from torch.distributed.tensor import Shard
from torch.nn import functional as F

import fsdpc

DIMS = fsdpc.DataParallelMeshDims(shard="data")
CUTS = {"up": 0, "down": 1}


class Block(nn.Module):
    """With a group, each of its ranks has a part of `up` and `down`, and of `gain`'s gradient."""

    def __init__(self, group=None):
        super().__init__()
        torch.manual_seed(0)
        self.group = group
        for name, shape in {"gain": [8], "up": [6, 8], "down": [8, 6], "bias": [8]}.items():
            values = torch.randn(shape)
            if group is not None and name in CUTS:
                values = values.chunk(group.size(), CUTS[name])[group.rank()].clone()
            setattr(self, name, nn.Parameter(values))

    def forward(self, x):
        assert type(self.up.data) is torch.Tensor
        y = F.linear(F.linear(x * self.gain, self.up).tanh(), self.down)
        if self.group is not None:
            y = spmd.all_reduce(y, self.group, src=spmd.P, dst=spmd.I)
        return y + self.bias


def annotated(mesh, **changes):
    model = Block(group := mesh.get_group("tensor"))
    data, tensor = spmd.MeshAxis.of(mesh.get_group("data")), spmd.MeshAxis.of(group)
    kinds = {"gain": spmd.R, "up": spmd.S(0), "down": spmd.S(1), "bias": spmd.I}
    for name, p in model.named_parameters():
        own = dict(zip((data, tensor), changes.get(name, (spmd.R, kinds[name])), strict=True))
        spmd.assert_type(p, {axis: kind for axis, kind in own.items() if kind is not None})
    return model


@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("options", [{}, {"shard_placement_fn": lambda _: Shard(-1)}], ids=len)
@on_ranks(4)
def test_the_shards_join_up_to_the_plain_model_as_it_trains(rank, world, tensor, options):
    mesh = mesh_of(data=world // tensor, tensor=tensor)
    model, plain = annotated(mesh), Block()
    fsdpc.fully_shard(model, mesh=mesh, dp_mesh_dims=DIMS, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
    for step in range(3):
        score(model(batch(rank // tensor, step))).backward()
        for other in range(world // tensor):
            (score(plain(batch(other, step))) * tensor / world).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with fsdpc.gathered(model), torch.no_grad():
            model.up.mul_(0.5), plain.up.mul_(0.5)
        for name, want in plain.state_dict().items():
            assert_same(model.state_dict()[name].full_tensor(), want, name, 10 * FP32_ROUNDING)


@on_ranks(4)
def test_an_annotation_that_does_not_say_how_to_average_is_refused(rank, world):
    mesh = mesh_of(data=2, tensor=2)
    for kinds, complaint in [
        ((spmd.V, spmd.R), "gain is .* on the data-parallel axis"),
        ((spmd.R, spmd.V), "gain is .*annotate it as R, I or S"),
        ((spmd.R, None), "gain is None .*annotate it as R, I or S"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            fsdpc.fully_shard(annotated(mesh, gain=kinds), mesh=mesh, dp_mesh_dims=DIMS)
    with pytest.raises(ValueError, match=r"gain is annotated on .* dp_mesh_dims"):
        fsdpc.fully_shard(annotated(mesh), mesh=mesh["data"])


class Pair(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y, y.tanh() + 1, x.cos()


@on_ranks(2)
def test_the_type_checker_sees_the_annotations_and_nothing_of_the_engine(rank, world):
    mesh = mesh_of(data=2)
    data = spmd.MeshAxis.of(mesh.get_group("data"))
    torch.manual_seed(0)
    plain = Pair(8, 8)
    model = copy.deepcopy(plain)
    for p in model.parameters():
        spmd.assert_type(p, {data: spmd.R})
    fsdpc.fully_shard(model, mesh=mesh, dp_mesh_dims=DIMS, reshard_after_forward=True)
    model.load_state_dict(plain.state_dict(), assign=True)
    x = batch(rank, 0).requires_grad_()
    with typecheck():
        spmd.assert_type(x, {data: spmd.V})
        outputs = model(x)
    assert [spmd.get_local_type(each) for each in outputs] == [{data: spmd.V}] * 3
    score(sum(outputs)).backward()
    (sum(score(sum(plain(batch(other, 0)))) for other in range(world)) / world).backward()
    assert_same(model.weight.grad.full_tensor(), plain.weight.grad, "gradient", FP32_ROUNDING)
