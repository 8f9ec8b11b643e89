"""Parameters in every layout that an optimizer meets, each beside a whole, plain twin."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fsdpc

# With three or four ranks, some shards of the last two are empty.
SHAPES = [(), (13, 7), (301,), (1, 5), (2, 3, 4)]


def mesh_of(*shape, names=None):
    return init_device_mesh(torch.get_default_device().type, shape, mesh_dim_names=names)


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def spread_like(model, whole):
    """A copy of `whole`, laid out over the ranks as `model` is. It does not communicate."""
    whole = whole.detach().clone()
    if not isinstance(model, DTensor):
        return whole
    return distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)


def assert_part_of(got, whole, **tolerance):
    __tracebackhide__ = True
    assert got.shape == whole.shape
    want = local(spread_like(got, whole))
    torch.testing.assert_close(local(got).detach(), want, equal_nan=True, **tolerance)


class Bag(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = nn.ParameterList(values)

    def forward(self, x):
        return x * 2


_MODELS = []


def sharded(dtype=torch.float32, shard=fsdpc.fully_shard, shapes=SHAPES, **options):
    """The parameters of a unit that has been used, so that its ranks are connected."""
    bag = shard(Bag(torch.randn(shape, dtype=dtype) for shape in shapes), **options)
    with torch.no_grad():
        bag(torch.ones(1))
    bag.reshard()
    _MODELS.append(bag)  # without which they would be mere DTensors
    return list(bag.parameters())


def plain(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape, dtype=dtype))


def two_dimensional_mix():
    """On four ranks: HSDP, FSDP with and without TP, TP alone, a mesh of its own, and plain."""
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    parallel = [
        distribute_tensor(torch.randn(8, 6), mesh["tp"], [placement], src_data_rank=None)
        for placement in (Shard(0), Shard(1), Replicate())
    ]
    both = fsdpc.fully_shard(Bag([*map(nn.Parameter, parallel), plain(5, 3)]), mesh=mesh["dp"])
    return [
        *sharded(mesh=mesh),
        *both.parameters(),
        nn.Parameter(parallel[1].clone()),
        *sharded(mesh=mesh_of(4)),
        plain(4, 3),
    ]


class Pair:
    """Parameters, and their twins for torch to work on. Every rank draws the same values."""

    def __init__(self, params):
        self.params = list(params)
        self.wholes = [nn.Parameter(torch.randn(p.shape, dtype=p.dtype)) for p in self.params]
        for param, whole in self:
            local(param).detach().copy_(local(spread_like(param, whole)))

    def __iter__(self):
        return zip(self.params, self.wholes, strict=True)

    def draw_gradients(self, without=(), scale=1.0):
        for i, (param, whole) in enumerate(self):
            whole.grad = None if i in without else torch.randn_like(whole) * scale
            param.grad = None if i in without else spread_like(param, whole.grad)

    def check_gradients(self, **tolerance):
        for param, whole in self:
            assert (param.grad is None) == (whole.grad is None)
            if whole.grad is not None:
                assert_part_of(param.grad, whole.grad, **tolerance)
