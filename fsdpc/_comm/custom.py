"""Collectives of the user's choice."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fsdpc import _C
from fsdpc._comm.c10d import Fabric, Peers, Wait, waits_of
from fsdpc._comm.comm import Comm
from fsdpc._comm.mesh import second_group
from fsdpc._compat import groups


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
