"""How ranks on one host find each other without torch, for as long as the engine's set-up takes.

Rank 0 listens on an abstract Unix socket, which leaves no file. Both ends check that the other is
the same user, and only plain bytes pass.
"""

import contextlib
import errno
import hashlib
import os
import socket
import struct
import time
from collections.abc import Iterator

_HELLO = struct.Struct("qq")  # rank, world size
_CREDENTIALS = struct.Struct("iII")  # process, user, group
_DATA, _FAILURE = b"d", b"f"  # what each message begins with
_LONGEST = 1 << 18  # more than the most ranks that can share memory ever say at once
_RETRY_SECONDS = 0.01


class Meeting:
    """A context manager. An exception that leaves it is passed on to the other ranks."""

    def __init__(self, name: str, rank: int, world: int, timeout: float) -> None:
        self._name, self._rank, self._world, self._timeout = name, rank, world, timeout
        self._address = address_of(name)
        self._deadline = time.monotonic() + timeout
        self._peers: dict[int, socket.socket] = {}
        self._sockets: list[socket.socket] = []

    def __enter__(self) -> "Meeting":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for link in self._sockets:
            with link, contextlib.suppress(OSError):
                if error is not None:
                    link.setblocking(False)
                    link.send(_FAILURE + (str(error) or repr(error)).encode(errors="replace"))

    def convene(self) -> None:
        if self._rank == 0:
            self._admit()
        else:
            self._knock()
        self._deadline = time.monotonic() + self._timeout

    def exchange(self, lane: int, mine: bytes, wait: bool) -> bytes:
        """Every rank's bytes, in rank order."""
        if self._rank != 0:
            self._send(0, mine)
            return self._receive(self._peers[0], "rank 0")
        others = range(1, self._world)
        everyones = mine + b"".join(self._receive(self._peers[r], f"rank {r}") for r in others)
        for rank in others:
            self._send(rank, everyones)
        return everyones

    # ---- Finding each other

    def _admit(self) -> None:
        # The name is free again before any rank leaves, so the next group may use it too.
        with _new_socket() as door:
            try:
                door.bind(self._address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                raise self._clash(0) from None
            door.listen(socket.SOMAXCONN)
            while missing := [r for r in range(1, self._world) if r not in self._peers]:
                with self._waiting(door, "rank " + ", ".join(map(str, missing))):
                    link, _ = door.accept()
                if _user_of(link) == os.geteuid():
                    self._sockets.append(link)
                    self._greet(link)
                else:
                    link.close()

    def _greet(self, link: socket.socket) -> None:
        hello = self._receive(link, "a rank")
        if len(hello) != _HELLO.size:
            raise RuntimeError(f"a rank of {self._name!r} runs another version of fsdpc")
        rank, world = _HELLO.unpack(hello)
        if world != self._world:
            raise RuntimeError(
                f"world_size is {self._world} on rank 0 but {world} on rank {rank}; "
                "pass the same on every rank"
            )
        if rank in self._peers:
            raise self._clash(rank)
        self._peers[rank] = link

    def _knock(self) -> None:
        link = self._peers[0] = _new_socket()
        self._sockets.append(link)
        while True:
            with self._waiting(link, "rank 0"):
                try:
                    link.connect(self._address)
                    break
                except (ConnectionRefusedError, BlockingIOError):
                    time.sleep(_RETRY_SECONDS)
        if _user_of(link) != os.geteuid():
            link.close()
            raise RuntimeError(f"another user holds the name {self._name!r}; choose another")
        self._send(0, _HELLO.pack(self._rank, self._world))

    def _clash(self, rank: int) -> RuntimeError:
        return RuntimeError(
            f"two processes are rank {rank} of {self._name!r}; give each process its own rank, "
            "and each job its own name"
        )

    # ---- Messages

    @contextlib.contextmanager
    def _waiting(self, link: socket.socket, whom: str) -> Iterator[None]:
        late = RuntimeError(
            f"rank {self._rank} timed out after {self._timeout:g} s waiting for {whom} to join "
            f"{self._name!r}; start every rank on this host, with the same name"
        )
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise late
        link.settimeout(left)
        try:
            yield
        except TimeoutError:
            raise late from None

    def _send(self, rank: int, data: bytes) -> None:
        link = self._peers[rank]
        # If the peer has gone, the next receive says why.
        with self._waiting(link, f"rank {rank}"), contextlib.suppress(ConnectionError):
            link.send(_DATA + data, socket.MSG_NOSIGNAL)

    def _receive(self, link: socket.socket, whom: str) -> bytes:
        message = b""
        for _ in range(2):  # a reset is reported ahead of the peer's last words
            with self._waiting(link, whom), contextlib.suppress(ConnectionError):
                message = link.recv(_LONGEST)
                break
        if message.startswith(_DATA):
            return message[1:]
        if message:
            raise RuntimeError(f"{whom} gave up: {message[1:].decode(errors='replace')}")
        raise RuntimeError(f"{whom} died or left while the ranks of {self._name!r} were meeting")


def address_of(name: str) -> str:
    return f"\0fsdpc-flat-{os.geteuid()}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _user_of(link: socket.socket) -> int:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1]
