"""Numbers that tell the models on one process group apart, though their units share names.

Ranks must arrive at the same numbers without a word, though one of them may have built more: a
trial, a dry run on meta, a copy to save. So a model is counted only in its *family*, those that it
could be mistaken for, and only once it has real shards. Where even a family's size differs between
ranks, the engine compares just the families. A dropped model keeps its place, since the ranks
collect their garbage at different times.
"""

import struct
import weakref
import zlib
from collections.abc import Iterator, Sequence

from torch.distributed.tensor import DTensor

from fsdpc import _C
from fsdpc._comm.comm import Comm
from fsdpc._units.unit import Unit

_SIZE = struct.Struct("I")


class Number(int):
    """A model's place in its family, from 1."""

    family: tuple[bytes, int, bytearray]  # an fsdpc_family, of csrc/core/comm.h


class Ticket:
    """A unit's claim to a number, which lapses when another unit encloses it."""

    def __init__(self, root: Unit, is_copy: bool) -> None:
        self.root = weakref.ref(root)
        self.description = b""  # as it was sharded, so that later changes keep twins apart
        self.is_real, self.is_copy = False, is_copy
        self.number = 0


class Roots:
    """Numbers the units that no other encloses, oldest first, when any is about to communicate.

    By then it no longer matters in which order the ranks have sharded a model's blocks.
    """

    def __init__(self) -> None:
        self._tickets: weakref.WeakKeyDictionary[Unit, Ticket] = weakref.WeakKeyDictionary()
        self._waiting: dict[Ticket, None] = {}
        self._sizes: dict[int, bytearray] = {}  # by signature; the engine reads them in place

    def add(self, unit: Unit, is_copy: bool = False) -> None:
        self._tickets[unit] = ticket = Ticket(unit, is_copy)
        self._waiting[ticket] = None

    def discard(self, unit: Unit) -> None:
        self._waiting.pop(self._tickets[unit], None)

    def number_of(self, units: Sequence[Unit], in_use: bool) -> int:
        """For a model, whose root comes first. It is 0 until `settle` gives the units another."""
        ticket = self._tickets[units[0]]
        ticket.description = ticket.description or _describe(units)
        ticket.is_real = ticket.is_real or not all(s.is_meta for s in _shards_of(units[0]))
        if in_use or any(bucket.is_connected for unit in units for bucket in unit.buckets):
            self.settle()
        return ticket.number

    def settle(self) -> None:
        """Comes before a unit's first collective, since its root may never be called."""
        for ticket in list(self._waiting):
            root = ticket.root() if ticket.description else None
            first = None if root is None else next(_shards_of(root), None)
            if ticket.is_real or (first is not None and not first.is_meta):
                self._count(ticket)
                _announce(ticket.number, getattr(root, "model", None))
            if ticket.number or root is None:
                self._waiting.pop(ticket, None)

    def _count(self, ticket: Ticket) -> None:
        made = "a copy" if ticket.is_copy else "an original"
        description = f"the model\t{made}\n".encode() + ticket.description
        signature = zlib.crc32(description)
        size = self._sizes.setdefault(signature, bytearray(_SIZE.size))
        ticket.number = number = Number(_SIZE.unpack(size)[0] + 1)
        number.family = description, signature, size
        _SIZE.pack_into(size, 0, number)


_roots: weakref.WeakKeyDictionary[Comm, Roots] = weakref.WeakKeyDictionary()


def roots_beside(unit: Unit) -> Roots:
    comm = unit.buckets[0].comm
    if comm not in _roots:
        _roots[comm] = Roots()
        comm.before_connect = _roots[comm].settle
    return _roots[comm]


def place_of(root: Unit) -> tuple[int, int]:
    """By this, all ranks put models in one order."""
    number = root.buckets[0].model_number
    return number.family[1] if isinstance(number, Number) else 0, number


def identity_of(root: Unit) -> bytes:
    """Equal on two ranks only if they are sure to mean one model."""
    number = root.buckets[0].model_number
    size = number.family[2] if isinstance(number, Number) else bytes(_SIZE.size)
    return struct.pack(">II", *place_of(root)) + bytes(size)


def _shards_of(root: Unit) -> Iterator[DTensor]:
    """Those that its modules hold now; a unit learns of `to_empty` only when it is used."""
    return (p for module in root.modules() for p in module.parameters() if isinstance(p, DTensor))


def _describe(units: Sequence[Unit]) -> bytes:
    """In the form of csrc/core/description.h. On other meshes, these ranks may rightly differ."""
    comm = units[0].buckets[0].comm
    found = sorted(
        (slot.name, tuple(slot.shard.shape), unit.name)
        for unit in units
        for bucket in unit.buckets
        if bucket.comm is comm
        for slot in bucket.shards.slots
    )
    lines = [
        f"a parameter\t{name}\nthe shape of {name}\t{shape}\nthe unit of {name}\t{unit}\n"
        for name, shape, unit in found
    ]
    return "".join([*lines, "a parameter\tmissing\n"]).encode()


def _announce(number: int, model: _C.Model | None) -> None:
    """A model that is gone needs no number, and one that is being linked gets it from there."""
    units = [] if model is None else model.units
    for unit in units:
        for bucket in unit.buckets:
            bucket.set_name(unit.name, number, len(units), rename=False)
