"""Sockets between ranks on several hosts, for the small all-gathers that every rank waits for.

The calling thread sends and receives by itself. Gloo would hand each message to a thread of its own
three times, which takes milliseconds where the ranks keep all cores busy.
"""

import contextlib
import secrets
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable, Sequence

_FRAME = struct.Struct("<BQ")  # what kind of message follows, and how long it is
_GREETING_SECONDS = 10


class Wires:
    """An all-gather takes log2(world) rounds, so a rank has that many wires each way."""

    def __init__(
        self,
        rank: int,
        names: Sequence[int],
        listener: socket.socket,
        exchange: Callable[[str], list[str]],
        seconds: float,
    ) -> None:
        """Collective. Only a rank that knows the token, from `exchange`, gets a wire."""
        world = len(names)
        self._rank, self._names = rank, names
        self._steps = [1 << turn for turn in range((world - 1).bit_length())]
        self._out: dict[int, socket.socket] = {}  # both by step
        self._in: dict[int, socket.socket] = {}
        weakref.finalize(self, _close, self._out, self._in).atexit = False
        token = exchange(secrets.token_hex(16))[0].encode()
        places = exchange("{} {}".format(*listener.getsockname()))
        for turn, step in enumerate(self._steps):
            host, port = places[(rank - step) % world].split()
            self._out[step] = socket.create_connection((host, int(port)), seconds)
            self._out[step].sendall(token + bytes([turn]))
        listener.settimeout(seconds)
        while len(self._in) < len(self._steps):
            wire, greeting = listener.accept()[0], b""
            wire.settimeout(_GREETING_SECONDS)
            with contextlib.suppress(OSError):
                greeting = wire.recv(len(token) + 1, socket.MSG_WAITALL)
            if secrets.compare_digest(greeting[:-1], token):
                self._in[1 << greeting[-1]] = wire
            else:
                wire.close()
        for wire in *self._out.values(), *self._in.values():
            wire.setblocking(False)
            wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def all_gather(self, kind: int, mine: bytes, timeout: Callable[[], float]) -> bytes:
        """Every rank's bytes, in order."""
        world, size = len(self._names), len(mine)
        rows = mine  # then those of the ranks after this one
        try:
            for step in self._steps:
                sent = rows[: min(step, world - step) * size]
                frame = _FRAME.pack(kind, len(sent))
                rows += self._swap(step, frame + sent, timeout)[len(frame) :]
        except BaseException:
            for wire in self._out.values():  # so that the others need not wait for this rank
                with contextlib.suppress(OSError):
                    wire.shutdown(socket.SHUT_WR)
            raise
        first = (world - self._rank) * size
        return rows[first:] + rows[:first]

    def _swap(self, step: int, message: bytes, timeout: Callable[[], float]) -> bytes:
        """Both at once, since a long message may not fit into the kernel's buffers."""
        out, into = self._out[step], self._in[step]
        unsent, received, began = memoryview(message), b"", time.monotonic()
        while True:
            try:
                direction = -step
                with contextlib.suppress(BlockingIOError):
                    unsent = unsent[out.send(unsent, socket.MSG_NOSIGNAL) :] if unsent else unsent
                direction = step
                with contextlib.suppress(BlockingIOError):
                    if missing := len(message) - len(received):
                        if not (part := into.recv(missing)):
                            raise ConnectionError("it has died, exited or given up")
                        received += part
            except ConnectionError as error:
                peer = self._name(direction)
                raise RuntimeError(f"the exchange with rank {peer} failed: {error}") from None
            if not message.startswith(received[: _FRAME.size]):
                raise RuntimeError(f"out of step with rank {self._name(step)}; see its output")
            if not unsent and len(received) == len(message):
                return received
            poll = select.poll()
            if unsent:
                poll.register(out, select.POLLOUT)
            if len(received) < len(message):
                poll.register(into, select.POLLIN)
            if not poll.poll(100) and time.monotonic() - began > timeout():
                raise RuntimeError(
                    "timed out; if a rank is only slow, raise the process group's timeout "
                    f"(waiting for rank {self._name(-step if unsent else step)})"
                )

    def _name(self, offset: int) -> int:
        return self._names[(self._rank + offset) % len(self._names)]


def _close(*tables: dict[int, socket.socket]) -> None:
    for table in tables:
        for wire in table.values():
            wire.close()
