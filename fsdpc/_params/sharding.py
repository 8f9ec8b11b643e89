"""How one parameter is cut into shards, and how those are described as DTensors."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fsdpc._comm.mesh import DataMesh
from fsdpc._compat import dtensors, grad_dtypes, overrides, spmd
from fsdpc._compat.engine import hide_from_type_checker
from fsdpc._compat.tensors import PLAIN, check_hooks, check_plain, is_extended, is_wrapper


@dataclass(frozen=True)
class Parallel:
    """A parameter that was a DTensor already, and is one again when gathered.

    With an `annotation` it was the rank's own part as a plain tensor, and is that again.
    """

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size
    local_shape: torch.Size
    data_dims: frozenset[int]  # of its mesh: those that fsdpc reduces over
    annotation: spmd.Annotation | None = None


@dataclass(frozen=True)
class Sharding:
    data: DataMesh
    dim: int
    mesh: DeviceMesh  # of the shard, as are the placements
    placements: tuple[Placement, ...]
    parallel: Parallel | None

    def describes(self, tensor: object) -> bool:
        return (
            isinstance(tensor, DTensor)
            and tensor.placements == self.placements
            and tensor.device_mesh == self.mesh
            and (self.parallel is None or tensor.shape == self.parallel.shape)
        )

    def gathered_shape(self, shard: DTensor) -> torch.Size:
        return shard.shape if self.parallel is None else self.parallel.local_shape

    @property
    def has_plain_parts(self) -> bool:
        annotation = None if self.parallel is None else self.parallel.annotation
        return annotation is not None and not annotation.is_whole

    def local_gradient(self, gradient: torch.Tensor, reduce: torch.dtype) -> torch.Tensor:
        """A gathered parameter's gradient as a plain tensor, with other parallelisms' sums done.

        Those run in the reduce dtype, if that is wider.
        """
        parallel = self.parallel
        if parallel and parallel.annotation and not parallel.annotation.is_whole:
            placements = parallel.annotation.gradient_placements
            gradient = dtensors.wrap(gradient.detach(), parallel.mesh, placements, parallel.shape)
        if self.parallel is None or not isinstance(gradient, DTensor):
            return gradient
        wanted = tuple(
            gradient.placements[i] if i in self.parallel.data_dims and found.is_partial() else own
            for i, (own, found) in enumerate(
                zip(self.parallel.placements, gradient.placements, strict=True)
            )
        )
        if wanted != gradient.placements:
            sums = any(
                found.is_partial() and found != own
                for found, own in zip(gradient.placements, wanted, strict=True)
            )
            with torch.no_grad():
                if sums and reduce.itemsize > gradient.itemsize:
                    gradient = cast(DTensor, gradient.to(reduce))
                gradient = gradient.redistribute(placements=wanted)
        return dtensors.settled(dtensors.local_of(gradient))

    def rows_of(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a gathered parameter."""
        if not whole.ndim:
            return whole
        chunks = whole.chunk(self.data.world, self.dim)
        if self.data.rank < len(chunks):
            return chunks[self.data.rank]
        return whole.new_zeros([0 if d == self.dim else n for d, n in enumerate(whole.shape)])

    @torch.inference_mode(False)
    @torch.no_grad()
    def cut(self, param: torch.Tensor, device: torch.device, copy: bool) -> DTensor:
        """This rank's shard. Without `copy` it may be a view, for the engine to adopt."""
        local = self.rows_of(_values_of(param).detach())
        if copy or local.is_meta or type(local) not in PLAIN or is_extended(local):
            rows, local = local, local.new_zeros(local.shape)
            local.copy_(rows)
        if not local.is_meta and local.device != device:
            local = local.to(device)
        # A DTensor keeps the offset of its first local tensor, and with one cannot be deep-copied.
        offset = local.storage_offset()
        first = local.as_strided(local.shape, local.stride(), 0) if offset else local
        shape = param.shape if self.parallel is None else self.parallel.shape
        shard = dtensors.wrap(first, self.mesh, self.placements, shape)
        shard = cast(DTensor, nn.Parameter(shard, param.requires_grad))
        if offset:
            dtensors.set_local(shard, local)
        if grad_dtypes.is_chosen(param):
            shard.grad_dtype = param.grad_dtype
        if type(param) is nn.Parameter:
            # Such as a mark that exempts it from weight decay.
            vars(shard).update({k: v for k, v in vars(param).items() if k not in spmd.ATTRIBUTES})
        overrides.share_hooks(param, shard)
        return shard


def sharding_of(param: torch.Tensor, name: str, data: DataMesh, placement_fn: Any) -> Sharding:
    local = _values_of(param)
    dim, data = _ask(placement_fn, param, name, data)
    if is_extended(local):
        check_hooks(local, name)
    elif type(local) in PLAIN or not is_wrapper(local):  # which may yet be given the hooks
        check_plain(local.detach(), "parameter", name)
    if isinstance(param, DTensor):
        if param.device_mesh.device_type != data.mesh.device_type:
            raise ValueError(
                f"{name} is on a {param.device_mesh.device_type} mesh, but fully_shard's mesh is "
                f"on {data.mesh.device_type}"
            )
        return (_beside if data.whole is None else _within)(param, name, data, dim)
    annotation = spmd.annotation_of(param, name, data.whole or data.mesh, data.dims)
    if annotation is not None and data.whole is not None:
        return _annotated(param, annotation, name, data, dim)
    if data.whole is not None:
        raise ValueError(
            f"with dp_mesh_dims every parameter must be a DTensor on the whole mesh, or have an "
            f"spmd_types annotation, but {name} is a plain tensor"
        )
    return Sharding(data, dim, data.mesh, _own_placements(data, _shard(param, dim, 1)), None)


def check_own_part(value: object, shard: DTensor, name: str) -> None:
    """A pickled DTensor has the rows of the rank that saved it, and a mesh that remembers which."""
    if isinstance(value, DTensor) and value.device_mesh.shape == shard.device_mesh.shape:
        saved, here = value.device_mesh.get_coordinate(), shard.device_mesh.get_coordinate()
        if saved is not None and here is not None:
            for placement, theirs, mine in zip(value.placements, saved, here, strict=True):
                if theirs != mine and not placement.is_replicate():
                    raise RuntimeError(
                        f"{name} was saved by another rank, and has only that rank's rows. Give "
                        "each rank the file that it saved, or use torch.distributed.checkpoint"
                    )


def _values_of(param: torch.Tensor) -> torch.Tensor:
    """What this rank holds. A subclass that only labels ordinary storage is shed, as in FSDP2."""
    local = dtensors.local_of(param) if isinstance(param, DTensor) else param
    if type(local) in (torch.Tensor, nn.Parameter) or is_extended(local):
        return local
    is_label = type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return local.as_subclass(torch.Tensor) if is_label else local


def _ask(placement_fn: Any, param: torch.Tensor, name: str, data: DataMesh) -> tuple[int, DataMesh]:
    answer = None if placement_fn is None else placement_fn(param)
    if (info := getattr(answer, "mesh_info", None)) is not None:  # a ShardPlacementResult
        own = DataMesh(info.mesh, info.shard_mesh_dim, info.replicate_mesh_dim)
        if own.device != data.device:
            raise ValueError(f"shard_placement_fn puts {name} on {own.device}, not {data.device}")
        if (dims := getattr(info, "dp_mesh_dims", None)) is not None:
            own.whole = info.spmd_mesh or getattr(param, "device_mesh", None)
            own.shard_names, own.replica_names = dims.shard_names, dims.replicate_names
        answer, data = answer.placement, own  # type: ignore[union-attr]
    if answer is None:
        return 0, data
    if type(answer) is not Shard:
        raise ValueError(
            f"shard_placement_fn must return a Shard, a ShardPlacementResult or None, but gave "
            f"{answer!r} for {name}"
        )
    dimensions = max(param.ndim, 1)
    if not -dimensions <= answer.dim < dimensions:
        raise ValueError(
            f"shard_placement_fn gave {answer!r} for {name}, whose shape is {tuple(param.shape)}"
        )
    return answer.dim % dimensions, data


def _shard(param: torch.Tensor, dim: int, earlier_cuts: int) -> Placement:
    """A scalar has no rows to share out."""
    return dtensors.shard_placement(dim, earlier_cuts) if param.ndim else Replicate()


def _own_placements(data: DataMesh, shard: Placement) -> tuple[Placement, ...]:
    return tuple(shard if d == data.shard_dim else Replicate() for d in range(data.mesh.ndim))


def _parallel(param: DTensor, data_dims: frozenset[int]) -> Parallel:
    local = dtensors.local_of(param)
    return Parallel(param.device_mesh, param.placements, param.shape, local.shape, data_dims)


def _cuts(param: DTensor, dim: int, first: int) -> int:
    """Into how many pieces the mesh's dimensions from `first` on have cut `dim`."""
    pieces = 1
    for i, placement in list(enumerate(param.placements))[first:]:
        if getattr(placement, "dim", None) == dim:
            pieces *= param.device_mesh.size(i)
    return pieces


def _beside(param: DTensor, name: str, data: DataMesh, dim: int) -> Sharding:
    """Tensor or expert parallelism, on other dimensions of the mesh that ours was cut from."""
    meshes, mesh = [data.mesh, param.device_mesh], None
    if all(each.mesh_dim_names for each in meshes):
        with contextlib.suppress(RuntimeError):  # they overlap, or have different parents
            mesh = dtensors.joined(meshes)
    if mesh is None:
        raise ValueError(
            f"{name} is already a DTensor on {param.device_mesh}, and fully_shard's mesh is "
            f"{data.mesh}. They must be different, named dimensions of one mesh, as in "
            'fully_shard(module, mesh=mesh["data"])'
        )
    own = _own_placements(data, _shard(param, dim, _cuts(param, dim, 0)))
    return Sharding(data, dim, mesh, own + param.placements, _parallel(param, frozenset()))


def _annotated(
    param: torch.Tensor, annotation: spmd.Annotation, name: str, data: DataMesh, dim: int
) -> Sharding:
    """`spmd_types`: the same as `_within`, but forward computes on plain tensors."""
    assert data.whole is not None
    shape = list(param.shape)
    for ranks, placement in zip(data.whole.shape, annotation.placements, strict=True):
        if isinstance(placement, Shard):
            shape[placement.dim] *= ranks
    described = dtensors.wrap(param.detach(), data.whole, annotation.placements, torch.Size(shape))
    sharding = _within(described, name, data, dim)
    assert sharding.parallel is not None
    hide_from_type_checker()
    return replace(sharding, parallel=replace(sharding.parallel, annotation=annotation))


def _within(param: DTensor, name: str, data: DataMesh, dim: int) -> Sharding:
    """`dp_mesh_dims`: the parameter is on the whole mesh, and replicated on our dimensions."""
    whole = param.device_mesh
    if whole != data.whole:
        raise ValueError(f"with dp_mesh_dims {name} must be on {data.whole}, not on {whole}")
    names = whole.mesh_dim_names or ()
    ours = {i: names[i] for i in data.dims}
    for i, dim_name in ours.items():
        if not param.placements[i].is_replicate():
            raise ValueError(
                f"{name} must be replicated on the data-parallel dimension {dim_name!r}, but is "
                f"{param.placements[i]!r} there"
            )
    parallel = _parallel(param, frozenset(ours))
    if not data.shard_names:
        return Sharding(data, dim, whole, param.placements, parallel)
    first = names.index(data.shard_names[0])
    if _cuts(param, dim, 0) != _cuts(param, dim, first) and len(data.shard_names) > 1:
        raise ValueError(f"{name}: put the data-parallel dimensions before the others in the mesh")
    shard = _shard(param, dim, _cuts(param, dim, first))
    if len(data.shard_names) == 1:
        placements = (*param.placements[:first], shard, *param.placements[first + 1 :])
        return Sharding(data, dim, whole, placements, parallel)

    # Several dimensions that are sharded as one appear as one, in the place of the first.
    meshes: list[DeviceMesh] = []
    joined: list[Placement] = []
    for i, dim_name in enumerate(names):
        if i == first:
            meshes.append(data.mesh)
            joined += _own_placements(data, shard)
        elif i not in ours:
            meshes.append(whole[dim_name])
            joined.append(param.placements[i])
    return Sharding(data, dim, dtensors.joined(meshes), tuple(joined), parallel)
