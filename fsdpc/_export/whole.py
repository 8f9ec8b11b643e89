"""Bringing a tensor's whole value to the writer's host memory, one slab at a time.

`full_tensor()` would hold up to three copies, on every rank and on the device. Here each rank puts
its part of a slab among zeros, and the slabs' bytes are summed, which is exact.
"""

import itertools
import mmap
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc._compat import devices, dtensors
from fsdpc._export.party import Party

_SLABS = 16  # in the largest tensor, as far as these bounds allow
_LEAST_BYTES, _MOST_BYTES = 2**18, 2**26


def check_layout(name: str, tensor: Tensor) -> None:
    if isinstance(tensor, DTensor) and (
        any(each.is_partial() for each in tensor.placements)
        or dtensors.local_of(tensor).shape != tuple(sum(map(len, own)) for own in _runs_of(tensor))
    ):
        raise ValueError(
            f"{name} is not cut into the parts that {tensor.placements} describe; redistribute it"
        )


def slab_bytes(largest: int) -> int:
    return min(max(largest // _SLABS, _LEAST_BYTES), _MOST_BYTES)


def whole_of(tensor: Tensor, dtype: torch.dtype, party: Party, nbytes: int) -> Tensor:
    """Collective. Only the writer gets values, and they are those of its own replica.

    A slab has about `nbytes`.
    """
    with party.together():
        whole = torch.empty(tensor.shape, dtype=dtype, device="meta")
        if party.writes:  # malloc would keep freed tensors' pages, and their sizes would add up
            pages = mmap.mmap(-1, max(whole.nbytes, dtype.itemsize), mmap.MAP_PRIVATE)
            whole = torch.frombuffer(pages, dtype=dtype)[: whole.numel()].view(whole.shape)
        if party.writes and not isinstance(tensor, DTensor):
            whole.copy_(tensor)
    if not isinstance(tensor, DTensor) or not whole.numel():
        return whole
    mesh, local = tensor.device_mesh, dtensors.local_of(tensor).detach()
    if (route := _route(tensor, party)) is None:
        return whole
    if type(local) is not Tensor:  # only its class can read it
        local = torch.empty(local.shape, dtype=local.dtype, device=local.device).copy_(local)
    if not route:
        return whole.copy_(local)

    runs, dim = _runs_of(tensor), max(range(whole.ndim), key=whole.size)
    size, row = whole.size(dim), whole.numel() // whole.size(dim)
    rows = min(max(nbytes // (row * dtype.itemsize), 1), size)
    memory = torch.empty(rows * row, dtype=dtype, device=devices.mesh_device(mesh))
    for start in range(0, size, rows):
        target = whole.narrow(dim, start, min(rows, size - start))
        raw = memory[: target.numel()].view(torch.uint8).zero_()
        slab = raw.view(dtype).view(target.shape)
        windows = [range(n) for n in slab.shape]
        windows[dim] = range(start, start + slab.size(dim))
        for box in itertools.product(*map(_overlaps, runs, windows)):
            there, here = zip(*box, strict=True)
            slab[there].copy_(local[here])
        for group, towards in route:
            dist.reduce(raw, towards, group=group)
        if party.writes:
            target.copy_(slab)
    return whole


def _route(tensor: DTensor, party: Party) -> list[tuple[dist.ProcessGroup, int]] | None:
    """The sums that this rank joins, and who gets each. None if it holds another replica."""
    mesh, ranks = tensor.device_mesh, tensor.device_mesh.mesh
    if party.writer not in ranks:
        return None
    goal, at = ((ranks == rank).nonzero()[0].tolist() for rank in (party.writer, party.rank))
    if any(at[i] != goal[i] for i, each in enumerate(tensor.placements) if each.is_replicate()):
        return None
    route = []
    for i, placement in enumerate(tensor.placements):
        if not placement.is_replicate() and mesh.size(i) > 1:
            at[i] = goal[i]
            route.append((mesh.get_group(i), towards := int(ranks[tuple(at)])))
            if towards != party.rank:
                break
    return route if route or party.writes else None


def _runs_of(tensor: DTensor) -> list[list[range]]:
    """For each dimension, the stretches of the whole that this rank holds, in order.

    A strided placement first cuts the dimension into blocks, and takes a part of each. A later
    placement then picks among those blocks.
    """
    mesh, blocks = tensor.device_mesh, [[[range(size)]] for size in tensor.shape]
    for i, placement in enumerate(tensor.placements):
        if (dim := getattr(placement, "dim", None)) is None:
            continue
        ranks, me, own = mesh.size(i), mesh.get_local_rank(i), blocks[dim]
        stride = int(getattr(placement, "split_factor", 1))
        if stride == 1 and len(own) % ranks == 0:
            blocks[dim] = own[me * len(own) // ranks :][: len(own) // ranks]
        else:
            runs = [run for block in own for run in block]
            blocks[dim] = [_chunk(_chunk(runs, stride, j), ranks, me) for j in range(stride)]
    return [[run for block in own for run in block] for own in blocks]


def _chunk(runs: list[range], chunks: int, index: int) -> list[range]:
    """As `torch.chunk` cuts."""
    size = -(-sum(map(len, runs)) // chunks)
    start, stop = index * size, (index + 1) * size
    return [run[max(start - at, 0) : max(stop - at, 0)] for run, at in _placed(runs)]


def _overlaps(runs: list[range], window: range) -> Iterator[tuple[slice, slice]]:
    """What the runs have in the window: where it lies there, and where in the local tensor."""
    for run, at in _placed(runs):
        start, stop = max(run.start, window.start), min(run.stop, window.stop)
        if start < stop:
            shift = at - run.start
            yield (
                slice(start - window.start, stop - window.start),
                slice(start + shift, stop + shift),
            )


def _placed(runs: list[range]) -> Iterator[tuple[range, int]]:
    return zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False)
