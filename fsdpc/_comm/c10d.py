"""What the engine asks of a torch process group: small exchanges, and the c10d transport."""

import contextlib
import datetime
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fsdpc import _C
from fsdpc._comm.control import Lane, open_lanes
from fsdpc._comm.wires import Wires
from fsdpc._compat import groups

Wait = Callable[[], object]

# Point-to-point messages on the user's group carry a tag from this range, apart from the user's.
_FIRST_TAG, _TAGS = 0x66730000, 1 << 16
_TEXT_BYTES = 64


class Peers:
    """A process group, held weakly: the cache of `Comm` must not keep it alive."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.device = device
        self.rank, self.world = (0, 1) if group is None else (group.rank(), group.size())
        self.names = (0,) if group is None else tuple(dist.get_process_group_ranks(group))
        backend = None if group is None else dist.get_backend(group)
        self.is_fake = backend == "fake"
        self.is_pretended = backend in ("fake", "threaded")
        self._group = None if group is None else weakref.ref(group)
        self._pid = os.getpid()
        self._wires: Wires | None = None
        self._lane: Lane | None = None
        groups.pause_at_exit()

    @property
    def group(self) -> dist.ProcessGroup:
        if os.getpid() != self._pid:
            raise RuntimeError("a forked child cannot use its parent's sharded model")
        if self._group is None or (group := self._group()) is None:
            raise RuntimeError("the mesh's process group has been destroyed")
        return group

    def is_of(self, group: dist.ProcessGroup) -> bool:
        return self._group is not None and self._group() is group and os.getpid() == self._pid

    def timeout(self) -> float:
        return groups.timeout_of(self.group, self.device).total_seconds()

    def open_lanes(self) -> None:
        """Collective. Ranks that share no memory need ways to talk that no payload can block."""
        if not self.is_pretended and dist.is_gloo_available():
            timeout = groups.timeout_of(self.group, self.device)
            self._wires, self._lane = open_lanes(self.group, self.exchange_text, timeout)

    def exchange_text(self, mine: str) -> list[str]:
        """Every rank's short text, in order, by the user's group."""
        texts = self.exchange(_C.SETUP_LANE, mine.encode().ljust(_TEXT_BYTES), True).decode()
        return [texts[i : i + _TEXT_BYTES].strip() for i in range(0, len(texts), _TEXT_BYTES)]

    def exchange(self, lane: int, mine: bytes, wait: bool) -> bytes:
        """Every rank's bytes, in order. Without `wait` it only takes part."""
        group = self.group
        if self.is_fake:  # whose other ranks always agree
            return mine * self.world
        if self._wires is not None and lane in (_C.VOTE_LANE, _C.DTYPE_LANE):
            return self._wires.all_gather(lane, mine, self.timeout)
        return self._exchange_tensors(group, lane, mine, wait)

    @groups.unobserved()
    def _exchange_tensors(
        self, group: dist.ProcessGroup, lane: int, mine: bytes, wait: bool
    ) -> bytes:
        sent = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
        if self._lane is None or lane == _C.SETUP_LANE:
            sent = sent.to(groups.exchange_device(group, self.device))
            received = sent.new_zeros((self.world, len(mine)))
            dist.all_gather(list(received), sent, group=group)
            return received.cpu().numpy().tobytes()

        received = sent.new_zeros((self.world, len(mine)))
        work = self._lane.start(sent, received, groups.timeout_of(group, self.device))
        if not wait:
            return b""
        _wait_all([work.wait])
        return received.numpy().tobytes()


class Fabric:
    """The collectives of csrc/transport/fabric.h. Each buffer has one row for each rank."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._launches = 0
        self._failed = False

    @groups.unobserved()
    def launch(self, collectives: list[tuple[int, Any, Any]]) -> list[Wait]:
        if self._failed:
            raise RuntimeError(_C.OUT_OF_STEP)
        waits: list[Wait] = []
        try:
            for pattern, data, received in collectives:
                waits += self._start(pattern, torch.from_dlpack(data), received)
        except Exception:
            with contextlib.suppress(RuntimeError):
                self.wait(waits)  # the engine takes it that nothing is open, and frees the buffer
            raise
        return waits

    def _start(self, pattern: int, parts: torch.Tensor, received: Any) -> list[Wait]:
        if pattern == _C.PATTERN_ALL_GATHER:
            return self.all_gather(parts)
        if pattern == _C.PATTERN_REDUCE_SCATTER:
            return self.reduce_scatter(parts)
        if pattern == _C.PATTERN_ALL_TO_ALL:
            return self.all_to_all(parts, torch.from_dlpack(received))
        return self.all_reduce(parts)

    @groups.unobserved()
    def wait(self, waits: list[Wait]) -> None:
        if self._failed:  # the rest would each take the whole timeout
            return
        self._failed = True
        _wait_all(waits)
        self._failed = False

    def all_gather(self, parts: torch.Tensor) -> list[Wait]:
        peers = self.peers
        mine = parts[peers.rank]
        if peers.is_fake:  # it would spread this rank's padding, which is uninitialised
            parts[: peers.rank] = parts[peers.rank + 1 :] = 0
            return []
        if groups.is_gloo_on_cpu(peers.group, peers.device):
            return self._swap([mine] * peers.world, parts)
        return waits_of(groups.all_gather(parts.view(-1), mine, group=peers.group, async_op=True))

    def reduce_scatter(self, parts: torch.Tensor) -> list[Wait]:
        mine, group = parts[self.peers.rank], self.peers.group
        return waits_of(groups.reduce_scatter(mine, parts.view(-1), group=group, async_op=True))

    def all_to_all(self, parts: torch.Tensor, received: torch.Tensor) -> list[Wait]:
        peers = self.peers
        if groups.is_gloo_on_cpu(peers.group, peers.device):
            return self._swap(list(parts), received)
        if peers.is_fake:  # as if every rank had this one's gradients
            received.copy_(parts[peers.rank])
            return []
        return waits_of(dist.all_to_all_single(received, parts, group=peers.group, async_op=True))

    def all_reduce(self, values: torch.Tensor) -> list[Wait]:
        return waits_of(dist.all_reduce(values, group=self.peers.group, async_op=True))

    def _swap(self, sent: list[torch.Tensor], received: torch.Tensor) -> list[Wait]:
        """Gloo's own collectives copy their buffers, and take twice as long as these messages."""
        peers, group = self.peers, self.peers.group
        self._launches += 1
        tag = _FIRST_TAG + self._launches % _TAGS
        others = [(peers.rank + step) % peers.world for step in range(1, peers.world)]
        works = [(r, group.recv([received[r]], r, tag)) for r in reversed(others)]
        works += [(r, group.send([sent[r]], r, tag)) for r in others]
        timeout = groups.timeout_of(group, peers.device)
        return [functools.partial(_wait_for, peers.names[r], work, timeout) for r, work in works]


def waits_of(work: dist.Work | None) -> list[Wait]:
    return [] if work is None else [work.wait]


def _wait_for(rank: int, work: dist.Work, timeout: datetime.timedelta) -> None:
    try:
        work.wait(timeout)
    except RuntimeError as error:
        raise RuntimeError(f"the exchange with rank {rank} failed: {error}") from None


def _wait_all(waits: list[Wait]) -> None:
    try:
        for wait in waits:
            wait()
    except RuntimeError as error:
        if "timed out" not in str(error).lower():
            raise
        raise RuntimeError(
            f"timed out; if a rank is only slow, raise the process group's timeout ({error})"
        ) from None
