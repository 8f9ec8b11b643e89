"""Private Gloo groups, by which ranks on several hosts talk while a payload is under way."""

import collections
import contextlib
import ctypes
import datetime
import ipaddress
import os
import resource
import secrets
import socket
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from fsdpc._compat import groups

# Gives every rank's text, in order.
Exchange = Callable[[str], list[str]]

_PASSING_DESCRIPTORS = 4  # for the store's file and for looking up addresses


class Lane:
    """Carries small messages on the CPU, whatever the backend of the user's group."""

    def __init__(
        self, group: dist.ProcessGroup, key: str, address: str, timeout: datetime.timedelta
    ) -> None:
        """Collective. It listens at `address`, or else where Gloo would."""
        try:
            self._gloo = groups.private_gloo(group, key, address, timeout)
        except RuntimeError as error:
            raise RuntimeError(
                "ranks on several hosts compare their steps over Gloo, which cannot connect them; "
                f"set GLOO_SOCKET_IFNAME to a network interface that joins the hosts ({error})"
            ) from None
        self._started: collections.deque[dist.Work] = collections.deque()
        weakref.finalize(self, _abandon_if_busy, self._gloo, self._started)  # also runs at exit

    def start(
        self, sent: torch.Tensor, received: torch.Tensor, timeout: datetime.timedelta
    ) -> dist.Work:
        """The caller need not wait. A failure that nobody waited for is raised by a later start."""
        # The newest is kept so that Gloo's thread never frees a tensor. That takes the GIL, and
        # would abort a process that is exiting.
        while self._started and self._started[0].is_completed():
            self._started.popleft().wait()
        self._started.append(groups.start_gloo_gather(self._gloo, list(received), sent, timeout))
        return self._started[-1]

    def send(self, data: torch.Tensor, rank: int) -> dist.Work:
        return self._gloo.send([data], rank, 0)

    def receive(self, data: torch.Tensor, rank: int) -> dist.Work:
        return self._gloo.recv([data], rank, 0)


def _abandon_if_busy(gloo: object, started: collections.deque[dist.Work]) -> None:
    """Gloo's destructor waits for open work, and so for a rank that may never come."""
    if not all(work.is_completed() for work in started):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((gloo, started)))


def open_lanes(
    group: dist.ProcessGroup, count: int, exchange: Exchange, timeout: datetime.timedelta
) -> list[Lane]:
    """Collective."""
    _agree_on_descriptors(group, count, exchange)
    nonce = exchange(secrets.token_hex(16))[0]  # a store may outlive a restart of the job
    address = _own_address(group, exchange)
    return [Lane(group, f"fsdpc/{nonce}/{i}", address, timeout) for i in range(count)]


def _agree_on_descriptors(group: dist.ProcessGroup, lanes: int, exchange: Exchange) -> None:
    """A rank that runs out of them inside Gloo cannot tell the others, who wait for it."""
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
    # Each has a socket for every peer, one that listens, a poller and both ends of a pipe.
    needed = lanes * interfaces * (group.size() + 3) + _PASSING_DESCRIPTORS
    free, limit = _free_descriptors(needed), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    answers = exchange("" if free == needed else f"{free} free of {limit}, and needs {needed}")
    for rank, answer in zip(dist.get_process_group_ranks(group), answers, strict=True):
        if answer:
            raise RuntimeError(
                f"rank {rank} has too many open files to connect to the other ranks: of its file "
                f"descriptors it has {answer}; close some files, or raise `ulimit -n`"
            )


def _free_descriptors(most: int) -> int:
    with contextlib.ExitStack() as opened:
        for count in range(most):
            try:
                opened.callback(os.close, os.open("/", os.O_PATH))
            except OSError:
                return count
    return most


def _own_address(group: dist.ProcessGroup, exchange: Exchange) -> str:
    """This host's address on the network by which the ranks met, or "" to leave it to Gloo.

    Gloo would look up the host's name, which often gives a loopback address. A job that has only
    used NCCL has had no reason to put that right.
    """
    is_chosen = bool(os.environ.get("GLOO_SOCKET_IFNAME"))
    address = "" if is_chosen else _address_towards(groups.host_of(group))
    addresses = exchange(address)
    if not address and not is_chosen:  # as on the store's own host
        address = _address_towards(next(filter(None, addresses), None))
    families = {ipaddress.ip_address(known).version for known in addresses if known}
    return address if len(families) == 1 else ""


def _address_towards(host: str | None) -> str:
    """The address from which this host reaches another, if others can use it too. Sends nothing."""
    try:
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return ""
    for family, kind, _, _, target in sorted(found, key=lambda entry: entry[0]):  # IPv4 first
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                address = ipaddress.ip_address(probe.getsockname()[0])
        except OSError:
            continue
        if address.is_loopback:
            break
        if address.version == 4 or not address.is_link_local:
            return str(address)
    return ""
