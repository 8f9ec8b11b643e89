"""Which ranks of a device mesh share a parameter's rows, and which hold replicas of them."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdpc._compat import devices, dtensors, groups


def default_mesh() -> DeviceMesh:
    """All ranks, on the accelerator if there is one. Starts the process group if need be."""
    if not dist.is_initialized():
        dist.init_process_group()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return init_device_mesh(accelerator.type if accelerator else "cpu", (dist.get_world_size(),))


class DataMesh:
    """The data-parallel dimensions of a mesh: one to shard on, one to replicate on, or both.

    With `dp_mesh_dims` they are cut from `whole`, on which the parameters are DTensors already.
    """

    whole: DeviceMesh | None = None
    shard_names: tuple[str, ...] = ()
    replica_names: tuple[str, ...] = ()

    def __init__(self, mesh: DeviceMesh, shard_dim: int | None, replica_dim: int | None) -> None:
        if mesh.get_coordinate() is None:
            raise ValueError(f"rank {dist.get_rank()} is not part of {mesh}")
        self.mesh, self.shard_dim, self.replica_dim = mesh, shard_dim, replica_dim
        self.device = devices.mesh_device(mesh)
        self.shard_group = None if shard_dim is None else mesh.get_group(shard_dim)
        self.replica_group = None if replica_dim is None else mesh.get_group(replica_dim)
        self.groups = [g for g in (self.shard_group, self.replica_group) if g is not None]
        self.rank = 0 if self.shard_group is None else self.shard_group.rank()
        self.world = 1 if self.shard_group is None else self.shard_group.size()

    @property
    def dims(self) -> list[int]:
        """The data-parallel ones, of `whole` if there is one."""
        if self.whole is None:
            return list(range(self.mesh.ndim))
        names = self.whole.mesh_dim_names or ()
        return [names.index(name) for name in (*self.replica_names, *self.shard_names)]

    @functools.cached_property
    def shard_mesh(self) -> DeviceMesh:
        if self.mesh.ndim == 1 or self.shard_dim is None:
            return self.mesh
        if (names := self.mesh.mesh_dim_names) is not None:
            return self.mesh[names[self.shard_dim]]
        return DeviceMesh.from_group(self.mesh.get_group(self.shard_dim), self.mesh.device_type)

    def neighbours(self, size: int) -> dist.ProcessGroup:
        """The `size` consecutive ranks of the shard group around this one. Collective at first."""
        assert self.shard_group is not None and self.shard_dim is not None
        known = _derived.setdefault(self.shard_group, {})
        if size not in known:
            rows = self.mesh.mesh.movedim(self.shard_dim, -1).reshape(-1, size).tolist()
            # Before torch 2.14, a group that only its members create hangs if those belong to
            # different numbers of groups. So all ranks create them all, if all are here.
            local = self.mesh.size() < dist.get_world_size()
            for ranks in rows:
                if dist.get_rank() in ranks:
                    known[size] = _group_like(self.shard_group, ranks, self.device, local)
                elif not local:
                    _group_like(self.shard_group, ranks, self.device, local)
        return known[size]


_derived: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, dist.ProcessGroup]]  # by size
_derived = weakref.WeakKeyDictionary()


def second_group(group: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """Another group of the same ranks. Collective the first time."""
    known = _derived.setdefault(group, {})
    if group.size() not in known:
        ranks = dist.get_process_group_ranks(group)
        known[group.size()] = _group_like(group, ranks, device, local=True)
    return known[group.size()]


def _group_like(
    model: dist.ProcessGroup, ranks: list[int], device: torch.device, local: bool
) -> dist.ProcessGroup:
    timeout, backend = groups.timeout_of(model, device), dist.get_backend(model)
    return dist.new_group(ranks, timeout, backend, use_local_synchronization=local)


def data_mesh(mesh: DeviceMesh, dp_mesh_dims: Any) -> DataMesh:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    if dp_mesh_dims is not None:
        return _cut_from(mesh, dp_mesh_dims)
    if mesh.ndim > 2:
        raise ValueError(
            f"mesh must have one or two dimensions, not {mesh.ndim}; pass its data-parallel ones, "
            "or name them in dp_mesh_dims"
        )
    return DataMesh(mesh, 0, None) if mesh.ndim == 1 else DataMesh(mesh, 1, 0)


def _cut_from(whole: DeviceMesh, dims: Any) -> DataMesh:
    if not (hasattr(dims, "shard_names") and hasattr(dims, "replicate_names")):
        raise TypeError(f"dp_mesh_dims must be a DataParallelMeshDims, not {dims!r}")
    shard, replica = tuple(dims.shard_names), tuple(dims.replicate_names)
    known = whole.mesh_dim_names or ()
    for name in (*shard, *replica):
        if name not in known:
            raise ValueError(f"dp_mesh_dims names {name!r}, but the mesh's dimensions are {known}")
        if (*shard, *replica).count(name) > 1:
            raise ValueError(f"dp_mesh_dims names {name!r} twice")
    if not shard and not replica:
        raise ValueError("dp_mesh_dims must name a dimension to shard or to replicate on")
    if shard and known[known.index(shard[0]) :][: len(shard)] != shard:
        raise ValueError(f"the dimensions to shard on, {shard}, must be adjacent in {known}")
    parts = [dtensors.flattened(whole, names) for names in (replica, shard) if names]
    mesh = parts[0] if len(parts) == 1 else dtensors.joined(parts)
    data = DataMesh(mesh, len(parts) - 1 if shard else None, 0 if replica else None)
    data.whole, data.shard_names, data.replica_names = whole, shard, replica
    return data
