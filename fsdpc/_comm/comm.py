"""The engine's side of a process group, and the choice of its transport."""

import os
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from fsdpc import _C
from fsdpc._comm import nccl
from fsdpc._comm.c10d import Fabric, Peers
from fsdpc._comm.selfcheck import check_transport
from fsdpc._compat import devices
from fsdpc._compat.engine import spares_for
from fsdpc._settings import transport_settings

# Below this, starting a thread for a gather costs a good part of what the gather does.
_WORTH_A_THREAD = 2 << 20


class Comm:
    """Shared by every unit that uses one process group on one device. Without a group, one rank."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._settings = transport_settings()
        if self._settings["FSDPC_TRANSPORT"] == "nccl" and devices.nccl_library(device) is None:
            raise ValueError(f"FSDPC_TRANSPORT=nccl needs a CUDA mesh, not one on {device}")
        self.device = device
        self.kernels = devices.open_device(device)
        self.peers = peers = Peers(group, device)
        self.rank, self.world = peers.rank, peers.world
        self.core = _C.Comm(self.kernels, self.rank, peers.names, peers.exchange, peers.timeout)
        self.core.serves = self.world > 1
        self.spares = spares_for(device)
        self.before_connect: Callable[[], None] = lambda: None
        self.is_joining = False  # inside fsdpc.join
        self._checked = False
        self._replicas: weakref.WeakSet[Comm] = weakref.WeakSet()

    @property
    def guesses_in_forward(self) -> bool:
        """Whether forward prefetches the unit that it expects next."""
        return self.core.transport != "shm" or bool(self._settings["FSDPC_SHM_OVERLAP"])

    def transport(self) -> str:
        """The one in use or, before the ranks have met, the likeliest."""
        if self.core.transport is not None or self.world == 1:
            return self.core.transport or "none"
        if asked := self._settings["FSDPC_TRANSPORT"]:
            return asked
        if devices.nccl_library(self.device) is not None:
            return "nccl"
        hosts = {rank // _ranks_per_host() for rank in self.peers.names}
        return "shm" if len(hosts) == 1 else "c10d"

    def connect(self) -> None:
        """Open the transport and check it, unless that is done. Collective the first time."""
        self.before_connect()
        if self._checked:
            return
        if self.core.transport is None:
            self._open_transport()
        # Shared memory runs only the CPU kernels, and a pretended group moves no real values.
        if (self.core.overlaps or self.kernels.max_terms == 1) and not self.peers.is_fake:
            check_transport(self.core, self.peers)
        self._checked = True

    def vote_alike(self, replicas: "Comm") -> None:
        """Collective the first time. Each of these ranks has replicas of its own.

        If some of those share a host, and so vote on every launch, then all must.
        """
        if self.world > 1 and replicas not in self._replicas:
            nearby = self.peers.exchange(_C.SETUP_LANE, bytes([replicas.core.is_nearby]), True)
            replicas.core.always_votes |= any(nearby)
            self._replicas.add(replicas)

    def meet(self, what: str) -> None:
        """Collective. Raises unless every rank is here too, where torch's own would hang."""
        if self.world > 1:
            try:
                with torch.inference_mode(False):
                    self.core.all_reduce(torch.zeros(3, device=self.device))
            except RuntimeError as error:
                raise RuntimeError(
                    f"{what} needs every rank; do it alike on all. {error}"
                ) from None

    def _open_transport(self) -> None:
        core, peers = self.core, self.peers
        if self.world == 1:
            core.meet_nearby()
            core.connect_nearby()
            return
        self._agree_on_settings()
        asked = self._settings["FSDPC_TRANSPORT"]
        try:
            self._meet_nearby()
            if asked in ("", "shm"):
                core.connect_nearby(self._overlap_from_bytes())
                return
        except OSError as error:
            if asked == "shm":
                raise RuntimeError(f"FSDPC_TRANSPORT=shm cannot be used: {error}") from None
        if not core.is_nearby:
            peers.open_lanes()
        if asked == "c10d" or not self._connect_on_streams(insist=bool(asked)):
            fabric = Fabric(peers)
            core.connect_c10d(fabric.launch, fabric.wait)

    def _connect_on_streams(self, insist: bool) -> bool:
        """Collective. Returns whether the ranks could, by NCCL or by pretending to."""
        library, peers = devices.nccl_library(self.device), self.peers
        direct = self._settings["FSDPC_GATHER"] != "packed"
        if library is not None and peers.is_fake:
            self.core.connect_fake(direct)
            return True
        if library is None or peers.is_pretended:
            return False
        try:
            return nccl.connect(self.core, peers, library, direct, insist)
        except OSError as error:  # on every rank
            if insist:
                raise RuntimeError(f"FSDPC_TRANSPORT=nccl cannot be used: {error}") from None
            return False

    def _meet_nearby(self) -> None:
        """Raises OSError, on every rank, unless all share memory."""
        if self.peers.is_pretended:
            raise OSError("the process group's ranks are not real processes")
        self.core.meet_nearby()

    def _overlap_from_bytes(self) -> int:
        """Gathers over shared memory run beside compute if every rank has a core to spare."""
        if asked := self._settings["FSDPC_SHM_OVERLAP"]:
            return 0 if asked == "on" else -1
        spare = len(os.sched_getaffinity(0)) // _ranks_per_host() > torch.get_num_threads()
        answers = self.peers.exchange(_C.SETUP_LANE, bytes([spare]), True)
        return _WORTH_A_THREAD if all(answers) else -1

    def _agree_on_settings(self) -> None:
        names = self.peers.names
        for name, value in self._settings.items():
            values = self.peers.exchange_text(value or "unset")
            for job_rank, other in zip(names, values, strict=True):
                if other != values[0]:
                    raise RuntimeError(
                        f"{name} is {values[0]} on rank {names[0]} but {other} on rank {job_rank}; "
                        "set it alike on every rank"
                    )


def _ranks_per_host() -> int:
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(told), 1) if told.isdecimal() else dist.get_world_size()


# Per process group, because torch builds a new mesh for every call that names none.
_comms: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[torch.device, bool], Comm]]
_comms = weakref.WeakKeyDictionary()


def comm_of(group: dist.ProcessGroup, device: torch.device, alone: bool = False) -> Comm:
    """With `alone`, just this rank of the group: the shard group of a unit that only replicates."""
    known = _comms.setdefault(group, {})
    if (device, alone) not in known:
        known[device, alone] = Comm(None if alone else group, device)
    return known[device, alone]
