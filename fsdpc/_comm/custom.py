"""The user's part in a unit's communication: collectives, their input, and their results."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fsdpc import _C
from fsdpc._comm.c10d import Fabric, Peers, Wait, waits_of
from fsdpc._comm.comm import Comm
from fsdpc._comm.mesh import second_group
from fsdpc._compat import groups
from fsdpc._compat.tensors import padded_chunk_shape
from fsdpc._params.shards import Shards

InputFunction = Callable[..., Callable[[torch.Tensor], None]]


@dataclass(frozen=True)
class Collectives:
    """With any of these set, the unit's shards or its replicas use the c10d transport."""

    all_gather: Any = None
    reduce_scatter: Any = None
    all_reduce: Any = None
    # Or a pair of torch's own for each shard group, by its ranks, and the setter that chose those.
    pairs: dict[tuple[int, ...], tuple[Any, Any]] = field(default_factory=dict)
    source: str | None = None
    separate_group: bool = False  # for reductions

    def serve(self, peers: Peers) -> bool:
        chosen = self.all_gather, self.reduce_scatter, self.pairs.get(peers.names, (None,))[0]
        return peers.world > 1 and (self.separate_group or any(c is not None for c in chosen))

    def install(self, core: _C.Bucket, peers: Peers) -> None:
        gather, reduce = self.pairs.get(peers.names, (None, None))
        gather = gather if self.all_gather is None else self.all_gather
        reduce = reduce if self.reduce_scatter is None else self.reduce_scatter
        reduces = reduce is not None or self.separate_group
        if not self.serve(peers):
            core.set_collectives(None, None, False)
        else:
            fabric = _CustomFabric(peers, gather, reduce, self.separate_group)
            core.set_collectives(fabric.launch, fabric.wait, reduces)


class _CustomFabric(Fabric):
    """A custom collective allocates its own buffers, so values are copied to and from those."""

    def __init__(self, peers: Peers, gather: Any, reduce: Any, separate_group: bool) -> None:
        super().__init__(peers)
        self._gather, self._reduce = gather, reduce
        self._reducers = peers
        if separate_group:
            self._reducers = Peers(second_group(peers.group, peers.device), peers.device)

    def all_gather(self, parts: torch.Tensor) -> list[Wait]:
        collective, peers = self._gather, self.peers
        if collective is None:
            return super().all_gather(parts)
        output = collective.allocate((parts.numel(),), dtype=parts.dtype, device=parts.device)
        mine = output.view_as(parts)[peers.rank].copy_(parts[peers.rank])
        arguments = {"output_tensor": output, "input_tensor": mine, "async_op": False}
        return _run("gather", collective, peers.group, arguments, output, parts.view(-1))

    def reduce_scatter(self, parts: torch.Tensor) -> list[Wait]:
        collective, group, mine = self._reduce, self._reducers.group, parts[self.peers.rank]
        if collective is None:
            return waits_of(groups.reduce_scatter(mine, parts.view(-1), group=group, async_op=True))
        terms, output = (
            collective.allocate((count,), dtype=parts.dtype, device=parts.device)
            for count in (parts.numel(), mine.numel())
        )
        terms.copy_(parts.view(-1))
        arguments = {"output_tensor": output, "input_tensor": terms, "op": dist.ReduceOp.SUM}
        return _run("reduce", collective, group, arguments, output, mine)


class CustomReplicas:
    """A replica group as the engine sees it, for the units whose all-reduce is the user's."""

    def __init__(self, comm: Comm) -> None:
        self._peers = peers = Peers(comm.peers.group, comm.device)
        self._fabric = _AllReduceFabric(peers)
        self.core = _C.Comm(comm.kernels, peers.rank, peers.names, peers.exchange, peers.timeout)

    @staticmethod
    def beside(comm: Comm) -> "CustomReplicas":
        if comm not in _custom_replicas:
            _custom_replicas[comm] = CustomReplicas(comm)
        return _custom_replicas[comm]

    def connect(self) -> None:
        """Collective the first time."""
        if self.core.transport is None:
            self._peers.open_lanes()
            self.core.connect_c10d(self._fabric.launch, self._fabric.wait)

    def serve(self, collectives: Collectives) -> None:
        """Say whose all-reduce starts next."""
        self._fabric.chosen = weakref.proxy(collectives)  # which may refer to their model


_custom_replicas: weakref.WeakKeyDictionary[Comm, CustomReplicas] = weakref.WeakKeyDictionary()


class _AllReduceFabric(Fabric):
    chosen: Collectives

    def all_reduce(self, values: torch.Tensor) -> list[Wait]:
        tensor = result = values.view(-1)
        if (source := self.chosen.reduce_scatter) is not None:  # its memory may be registered
            tensor = source.allocate(result.shape, dtype=result.dtype, device=result.device)
            tensor.copy_(result)
        arguments = {"tensor": tensor, "op": dist.ReduceOp.SUM}
        collective, group = self.chosen.all_reduce, self.peers.group
        return _run("all-reduce", collective, group, arguments, tensor, result)


def _run(
    kind: str,
    collective: Any,
    group: dist.ProcessGroup,
    arguments: dict[str, Any],
    output: torch.Tensor,
    result: torch.Tensor,
) -> list[Wait]:
    """Call it as FSDP2 does: not asynchronously, but on a stream beside compute."""
    streams, stream = torch.get_device_module(output.device), _stream_for(kind, output.device)
    stream.wait_stream(streams.current_stream())
    with streams.stream(stream), torch.no_grad():
        if (work := collective(group=group, **arguments)) is not None:
            work.wait()
        done = streams.Event()
        done.record()

    def finish() -> None:
        done.wait()
        if result is not output:
            result.copy_(output)
        arguments.clear()  # the input had to live until compute has waited

    return [finish]


@functools.cache
def _stream_for(kind: str, device: torch.device) -> Any:
    """One for each kind of collective, or a reduction would hold up the next gather."""
    return torch.get_device_module(device).Stream()


class Packer:
    """Passes a group's gradients through the user's function, which packs them as FSDP2 does.

    That function must see the sum of the microbatches, so this keeps the unsynced ones.
    """

    def __init__(self) -> None:
        self._unsynced: dict[int, torch.Tensor] = {}

    def forget(self) -> None:
        self._unsynced.clear()

    def forget_one(self, index: int) -> None:
        self._unsynced.pop(index, None)

    @torch.no_grad()
    def apply(
        self,
        function: InputFunction | None,
        gradients: tuple[torch.Tensor | None, ...],
        shards: Shards,
        sync: bool,
    ) -> tuple[torch.Tensor | None, ...]:
        """The gradients that the engine should take."""
        totals, self._unsynced = self._unsynced, {}
        keeps = function is not None and not sync
        for i, gradient in enumerate(gradients):
            if gradient is not None and i in totals:
                totals[i] += gradient.to(totals[i].dtype)
            elif gradient is not None:
                totals[i] = gradient.to(shards.dtypes[i].reduce, copy=True) if keeps else gradient
        if keeps:
            self._unsynced, totals = totals, {}
        elif function is not None and (cut := [i for i in sorted(totals) if totals[i].ndim]):
            totals.update(zip(cut, _repacked(function, cut, totals, shards), strict=True))
        return tuple(map(totals.get, range(len(gradients))))


def _repacked(
    function: InputFunction, indices: list[int], totals: dict[int, torch.Tensor], shards: Shards
) -> Iterator[torch.Tensor]:
    """The whole gradients that the function's buffer stands for. Its row r has rank r's shards."""
    data = shards.shardings[0].data
    dims = [shards.shardings[i].dim for i in indices]
    shapes = [totals[i].shape for i in indices]
    chunks = [padded_chunk_shape(s, dim, data.world) for s, dim in zip(shapes, dims, strict=True)]
    sizes = [chunk.numel() for chunk in chunks]
    copy_in = function([totals[i] for i in indices], shard_dims=list(dims), world_size=data.world)
    dtype = functools.reduce(torch.promote_types, [shards.dtypes[i].reduce for i in indices])
    rows = torch.zeros((data.world, sum(sizes)), dtype=dtype, device=data.device)
    copy_in(rows.view(-1))
    parts = rows.split(sizes, dim=1)
    for i, dim, shape, chunk, part in zip(indices, dims, shapes, chunks, parts, strict=True):
        whole = torch.cat([row.view(chunk) for row in part], dim).narrow(dim, 0, shape[dim])
        yield (whole if shards.dtypes[i].reduce.is_complex else whole.real).contiguous()


@dataclass(frozen=True)
class ResultHook:
    function: Callable[[torch.Tensor], None]
    stream: Any

    @torch.no_grad()
    def apply(self, results: dict[int, torch.Tensor], shards: Shards) -> dict[int, torch.Tensor]:
        """Show the hook one flat tensor, and return what it leaves there.

        The hook may sum it with other ranks', so its size never depends on which gradients exist:
        each trainable parameter has a whole chunk, of zeros if need be.
        """
        indices = [i for i, trainable in enumerate(shards.trainable) if trainable or i in results]
        locals_, data = shards.locals(), shards.shardings[0].data
        sizes, dtype = [], torch.bool
        for i in indices:
            shape, dim = shards.layout.shapes[i], shards.shardings[i].dim
            sizes.append(padded_chunk_shape(shape, dim, data.world).numel())
            dtype = torch.promote_types(dtype, shards.dtypes[i].reduce)
        flat = torch.zeros(sum(sizes), dtype=dtype, device=data.device)
        places = {
            i: piece[: locals_[i].numel()].view(locals_[i].shape)
            for i, piece in zip(indices, flat.split(sizes), strict=True)
        }
        for i, result in results.items():
            places[i].copy_(result)
        with self._on_stream(data.device):
            self.function(flat)
        return {i: place if locals_[i].is_complex() else place.real for i, place in places.items()}

    @contextlib.contextmanager
    def _on_stream(self, device: torch.device) -> Iterator[None]:
        streams = torch.get_device_module(device)
        current = streams.current_stream()
        stream = self.stream or current
        stream.wait_stream(current)
        with streams.stream(stream):
            yield
        current.wait_stream(stream)
