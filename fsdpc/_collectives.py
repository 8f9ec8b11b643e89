"""The user's part in a unit's communication: custom collectives, and a hook on the results."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from fsdpc import _C
from fsdpc._c10d import Fabric, Peers, Wait, waits_of
from fsdpc._compat import groups
from fsdpc._mesh import second_group
from fsdpc._shards import Shards


@dataclass(frozen=True)
class Collectives:
    """With any of these set, the unit uses the c10d transport."""

    all_gather: Any = None
    reduce_scatter: Any = None
    # Or a pair of torch's own for each shard group, by its ranks, and the setter that chose those.
    pairs: dict[tuple[int, ...], tuple[Any, Any]] = field(default_factory=dict)
    source: str | None = None
    separate_group: bool = False  # for reductions

    def serve(self, peers: Peers) -> bool:
        chosen = self.all_gather, self.reduce_scatter, self.pairs.get(peers.names, (None,))[0]
        return peers.world > 1 and (self.separate_group or any(c is not None for c in chosen))

    def install(self, core: _C.Unit, peers: Peers) -> None:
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
        self._streams = torch.get_device_module(peers.device)
        # One for each kind, or a reduction would hold up the next gather.
        self._gather_stream, self._reduce_stream = _streams_on(peers.device)

    def all_gather(self, parts: torch.Tensor) -> list[Wait]:
        collective, peers = self._gather, self.peers
        if collective is None:
            return super().all_gather(parts)
        output = collective.allocate((parts.numel(),), dtype=parts.dtype, device=parts.device)
        mine = output.view_as(parts)[peers.rank].copy_(parts[peers.rank])
        arguments = {"input_tensor": mine, "group": peers.group, "async_op": False}
        return self._run(collective, self._gather_stream, output, parts.view(-1), arguments)

    def reduce_scatter(self, parts: torch.Tensor) -> list[Wait]:
        collective, group, mine = self._reduce, self._reducers.group, parts[self.peers.rank]
        if collective is None:
            return waits_of(groups.reduce_scatter(mine, parts.view(-1), group=group, async_op=True))
        terms, output = (
            collective.allocate((count,), dtype=parts.dtype, device=parts.device)
            for count in (parts.numel(), mine.numel())
        )
        terms.copy_(parts.view(-1))
        arguments = {"input_tensor": terms, "group": group, "op": dist.ReduceOp.SUM}
        return self._run(collective, self._reduce_stream, output, mine, arguments)

    def _run(
        self,
        collective: Any,
        stream: Any,
        output: torch.Tensor,
        result: torch.Tensor,
        arguments: dict[str, Any],
    ) -> list[Wait]:
        """Call it as FSDP2 does: not asynchronously, but on a stream beside compute."""
        stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(stream), torch.no_grad():
            if (work := collective(output_tensor=output, **arguments)) is not None:
                work.wait()
            done = self._streams.Event()
            done.record()

        def finish() -> None:
            done.wait()
            result.copy_(output)
            arguments.clear()  # the input had to live until compute has waited

        return [finish]


@functools.cache
def _streams_on(device: torch.device) -> tuple[Any, Any]:
    streams = torch.get_device_module(device)
    return streams.Stream(), streams.Stream()


@dataclass(frozen=True)
class ResultHook:
    function: Callable[[torch.Tensor], None]
    stream: Any

    @torch.no_grad()
    def apply(
        self, results: dict[int, torch.Tensor], shards: Shards, policy: MixedPrecisionPolicy
    ) -> dict[int, torch.Tensor]:
        """Show the hook one flat tensor, and return what it leaves there.

        The hook may sum it with other ranks', so its size never depends on which gradients exist:
        each trainable parameter has a whole chunk, of zeros if need be.
        """
        indices = [i for i, trainable in enumerate(shards.trainable) if trainable or i in results]
        locals_, data = shards.locals(), shards.shardings[0].data
        sizes, dtype = [], torch.bool
        for i in indices:
            shape, dim = shards.layout.shapes[i], shards.shardings[i].dim
            rows = shape[dim] if shape else 1
            sizes.append(shape.numel() // max(rows, 1) * -(-rows // data.world))
            own = locals_[i].dtype
            reduce = own if own.is_complex else policy.reduce_dtype or own
            dtype = torch.promote_types(dtype, reduce)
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
