"""Combining a few numbers over all the ranks that hold a part or a copy of some parameters."""

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fsdpc._comm.comm import comm_of
from fsdpc._compat import devices


def combined(
    values: torch.Tensor,
    params: Iterable[torch.Tensor],
    combine: Callable[[torch.Tensor, int], torch.Tensor],
) -> torch.Tensor:
    """`torch.mean`, `amax` or `amin` of each rank's fp64 `values`, with the same bits on all.

    Collective, once for each dimension of the parameters' mesh. The host waits for no device.
    """
    home = values.device
    for mesh in _widest_meshes(params):
        device = devices.mesh_device(mesh)
        for group in mesh.get_all_groups():
            if group.size() > 1:
                values = combine(_from_each_rank(values.to(device), group), 0)
    return values.to(home)


def _widest_meshes(params: Iterable[torch.Tensor]) -> list[DeviceMesh]:
    """Their meshes, but for those whose ranks are all in another."""
    meshes = {id(mesh := p.device_mesh): mesh for p in params if isinstance(p, DTensor)}
    mine = [mesh for mesh in dict.fromkeys(meshes.values()) if mesh.get_coordinate() is not None]
    if len(mine) < 2:
        return mine
    widest: dict[frozenset[int], DeviceMesh] = {}
    for mesh in sorted(mine, key=DeviceMesh.size, reverse=True):
        ranks = frozenset(mesh.mesh.flatten().tolist())
        if not any(ranks <= other for other in widest):
            widest[ranks] = mesh
    return list(widest.values())


@torch.inference_mode(False)
def _from_each_rank(values: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """One row for each rank. Adding zeros is exact, in whatever order a library does it."""
    rows = values.new_zeros((group.size(), *values.shape))
    rows[group.rank()] = values
    core = comm_of(group, values.device).core
    if core.transport is None:  # no unit uses this group, and one sum is not worth a connection
        dist.all_reduce(rows, group=group)
    else:
        core.all_reduce(rows)
    return rows
