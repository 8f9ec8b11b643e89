"""The ways by which ranks on several hosts talk while a payload is under way."""

import collections
import contextlib
import ctypes
import datetime
import fcntl
import ipaddress
import os
import resource
import secrets
import socket
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from fsdpc._comm.wires import Wires
from fsdpc._compat import groups

# Gives every rank's text, in order.
Exchange = Callable[[str], list[str]]

_PASSING_DESCRIPTORS = 4  # for the store's file and for looking up addresses
_SIOCGIFADDR = 0x8915


class Lane:
    """A private Gloo group, for small all-gathers that go on while a rank does something else."""

    def __init__(
        self, group: dist.ProcessGroup, key: str, address: str, timeout: datetime.timedelta
    ) -> None:
        """Collective. It listens at `address`, or else where Gloo would."""
        try:
            self._gloo = groups.private_gloo(group, key, address, timeout)
        except RuntimeError as error:
            raise _unreachable(error) from None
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


def _unreachable(error: Exception) -> RuntimeError:
    return RuntimeError(
        "ranks on several hosts compare their steps over TCP, and cannot connect; set "
        f"GLOO_SOCKET_IFNAME to a network interface that joins the hosts ({error})"
    )


def _abandon_if_busy(gloo: object, started: collections.deque[dist.Work]) -> None:
    """Gloo's destructor waits for open work, and so for a rank that may never come."""
    if not all(work.is_completed() for work in started):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((gloo, started)))


def open_lanes(
    group: dist.ProcessGroup, exchange: Exchange, timeout: datetime.timedelta
) -> tuple[Wires, Lane]:
    """Collective."""
    _agree_on_descriptors(group, exchange)
    nonce = exchange(secrets.token_hex(16))[0]  # a store may outlive a restart of the job
    address = _own_address(group, exchange)
    lane = Lane(group, f"fsdpc/{nonce}", address, timeout)
    names = dist.get_process_group_ranks(group)
    try:
        with _listen([address] if address else _addresses_of_gloo()) as listener:
            return Wires(group.rank(), names, listener, exchange, timeout.total_seconds()), lane
    except OSError as error:
        raise _unreachable(error) from None


def _listen(hosts: list[str]) -> socket.socket:
    """At the first that this host has."""
    for host in hosts:
        with contextlib.suppress(OSError):
            family, *_, place = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            return socket.create_server(place, family=family)
    raise OSError(f"cannot listen at any of {hosts}")


def _addresses_of_gloo() -> list[str]:
    """Where that listens if it is given no address."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if not name:
        return [socket.gethostname(), "localhost"]
    with socket.socket() as probe, contextlib.suppress(OSError):
        answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
        return [socket.inet_ntoa(answer[20:24])]
    rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
    return [str(ipaddress.IPv6Address(int(row[0], 16))) for row in rows if row[-1] == name]


def _agree_on_descriptors(group: dist.ProcessGroup, exchange: Exchange) -> None:
    """A rank that runs out of them inside Gloo cannot tell the others, who wait for it."""
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
    # Each has a socket for every peer, one that listens, a poller and both ends of a pipe.
    wires = 2 * (group.size() - 1).bit_length()
    needed = interfaces * (group.size() + 3) + wires + _PASSING_DESCRIPTORS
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
