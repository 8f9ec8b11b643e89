"""Torch's private parts of DTensor and DeviceMesh."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
import torch.distributed.fsdp
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from fsdpc._compat.tensors import strides_of


@dataclass
class _MeshDims:
    """The data-parallel dimensions of a mesh, by name. For a torch that lacks its own class.

    Example::

        fully_shard(model, mesh=mesh, dp_mesh_dims=DataParallelMeshDims(shard="data"))
    """

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None

    @property
    def shard_names(self) -> tuple[str, ...]:
        return _names(self.shard)

    @property
    def replicate_names(self) -> tuple[str, ...]:
        return _names(self.replicate)


def _names(dims: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (dims,) if isinstance(dims, str) else tuple(dims or ())


if TYPE_CHECKING:
    from torch.distributed.fsdp import DataParallelMeshDims as DataParallelMeshDims
else:  # torch 2.11 has none
    DataParallelMeshDims = getattr(torch.distributed.fsdp, "DataParallelMeshDims", _MeshDims)


def wrap(
    local: torch.Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size
) -> DTensor:
    meta = TensorMeta(shape, strides_of(shape), local.dtype)
    return DTensor(local, DTensorSpec(mesh, placements, tensor_meta=meta), requires_grad=False)


def wrap_like(model: DTensor, local: torch.Tensor) -> DTensor:
    # DTensor's __init__ does nothing, and costs more than its __new__.
    return DTensor.__new__(DTensor, local, model._spec, requires_grad=False)


def spec_in(model: DTensor, dtype: torch.dtype) -> DTensorSpec:
    """What describes a tensor that is sharded like `model`, but has this dtype."""
    spec = model._spec
    meta = TensorMeta(spec.shape, spec.stride, dtype)
    return spec if spec.tensor_meta == meta else replace(spec, tensor_meta=meta)


def wrap_gradient(param: DTensor, local: torch.Tensor) -> DTensor:
    return DTensor.__new__(DTensor, local, spec_in(param, local.dtype), requires_grad=False)


def set_spec(tensor: DTensor, spec: DTensorSpec) -> None:
    tensor._spec = spec


local_of: Callable[[DTensor], torch.Tensor] = operator.attrgetter("_local_tensor")


def set_local(tensor: DTensor, local: torch.Tensor) -> None:
    tensor._local_tensor = local


def same_sharding(a: DTensor, b: DTensor) -> bool:
    return a._spec is b._spec or (a.placements == b.placements and a.device_mesh == b.device_mesh)


def lie_alike(a: DTensor, b: DTensor) -> bool:
    """Whether their local tensors hold the same elements, as plain values."""
    mine, other = a._spec, b._spec
    return (
        type(a._local_tensor) is torch.Tensor
        and (mine is other or (mine.shape == other.shape and same_sharding(a, b)))
        and not any(map(_is_partial, mine.placements))
    )


_is_partial = operator.methodcaller("is_partial")


def leaves_a_rank_empty(tensor: DTensor) -> bool:
    pairs = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    cuts = [(tensor.shape[each.dim], ranks) for each, ranks in pairs if isinstance(each, Shard)]
    return any(rows <= -(-rows // ranks) * (ranks - 1) for rows, ranks in cuts)


def rebind(tensor: DTensor, values: DTensor) -> None:
    """`tensor.data = values`, which on a DTensor changes only what describes it."""
    local = values._local_tensor
    local = local.detach() if local.requires_grad else local
    first = local.as_strided(local.shape, local.stride(), 0) if local.storage_offset() else local
    tensor.data = wrap_like(values, first)
    tensor._spec, tensor._local_tensor = values._spec, local


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a collective that may still be running."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def shard_placement(dim: int, earlier_cuts: int) -> Placement:
    """Sharding on `dim`, after later dimensions of the mesh have cut it into so many pieces."""
    return Shard(dim) if earlier_cuts == 1 else _StridedShard(dim, split_factor=earlier_cuts)


def flattened(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    return mesh[names[0]] if len(names) == 1 else mesh[names]._flatten("_".join(names))


def joined(meshes: list[DeviceMesh]) -> DeviceMesh:
    return DeviceMesh._concatenate(meshes)
