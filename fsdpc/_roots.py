"""Numbers that tell the models on one process group apart, though their units share names.

Ranks must arrive at the same numbers without a word, though one of them may have built more: a
trial, a dry run on meta, a copy to save. So a model is counted only among those that it could be
mistaken for: they have its parameters, have had real shards, and are copies of the same model or of
none. A dropped model keeps its place, since the ranks collect their garbage at different times.
"""

import collections
import hashlib
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch.distributed.tensor import DTensor

from fsdpc import _C

if TYPE_CHECKING:
    from fsdpc._model import Model
    from fsdpc._unit import Unit


class Number(int):
    """What the ranks compare. For its errors, the engine also reads a name and a description."""

    texts: tuple[bytes, bytes]


class Ticket:
    """A unit's claim to a number, which lapses when another unit encloses it."""

    def __init__(self, era: int) -> None:
        self.era = era
        self.origin: Ticket | None = None  # that of the model which this is a copy of
        self.root: weakref.ref[Unit] | None = None
        self.description = b""  # as it was sharded, so that later changes keep twins apart
        self.is_real = False
        self.name = "an unused model"  # a copy has that of its first ancestor
        self.number = 0


class Roots:
    """Numbers the units that no other encloses, oldest first, when any is about to communicate.

    By then it no longer matters in which order the ranks have sharded a model's blocks.
    """

    def __init__(self, core: _C.Group) -> None:
        self._core = core
        self._waiting: dict[Ticket, None] = {}
        self._counts: collections.Counter[bytes] = collections.Counter()

    def add(self) -> Ticket:
        # Ranks that have disagreed may have counted different models, so they start afresh.
        ticket = Ticket(era=self._core.mismatches)
        self._waiting[ticket] = None
        return ticket

    def discard(self, ticket: Ticket) -> None:
        self._waiting.pop(ticket, None)

    def number_of(self, ticket: Ticket, units: Sequence["Unit"], in_use: bool) -> int:
        """For a model, whose root comes first. It is 0 until `settle` gives the units another."""
        if ticket.root is None:
            ticket.root, ticket.description = weakref.ref(units[0]), _describe(units)
        ticket.is_real = ticket.is_real or not all(s.is_meta for s in _shards_of(units[0]))
        if in_use or any(group.is_connected for unit in units for group in unit.groups):
            self.settle()
        return ticket.number

    def settle(self) -> None:
        """Comes before a unit's first collective, since its root may never be called."""
        for ticket in list(self._waiting):
            root = ticket.root and ticket.root()
            first = None if root is None else next(_shards_of(root), None)
            if ticket.is_real or (first is not None and not first.is_meta):
                self._count(ticket)
                _announce(ticket.number, getattr(root, "model", None))
            if ticket.number or root is None:
                self.discard(ticket)

    def _count(self, ticket: Ticket) -> None:
        origin = ticket.origin
        family = _digest(ticket.description, ticket.era, origin and int(origin.number))
        self._counts[family] += 1
        count, since = self._counts[family], f" since mismatch {ticket.era}" * bool(ticket.era)
        ticket.name = f"model {count}{since}" if origin is None else origin.name
        name = ticket.name if origin is None else f"copy {count} of {ticket.name}"
        ticket.number = number = Number(int.from_bytes(_digest(family, count)[:4], "little") or 1)
        number.texts = name.encode(), ticket.description
        ticket.origin = None


def _digest(data: bytes, *more: int | None) -> bytes:
    return hashlib.sha256(data + repr(more).encode()).digest()


def _shards_of(root: "Unit") -> Iterator[DTensor]:
    """Those that its modules hold now; a unit learns of `to_empty` only when it is used."""
    return (p for module in root.modules() for p in module.parameters() if isinstance(p, DTensor))


def _describe(units: Sequence["Unit"]) -> bytes:
    """In the form of csrc/core/description.h. On other meshes, these ranks may rightly differ."""
    ranks = units[0].groups[0].ranks
    found = sorted(
        (slot.name, tuple(slot.shard.shape), unit.name)
        for unit in units
        for group in unit.groups
        if group.ranks is ranks
        for slot in group.shards.slots
    )
    lines = [
        f"a parameter\t{name}\nthe shape of {name}\t{shape}\nthe unit of {name}\t{unit}\n"
        for name, shape, unit in found
    ]
    return "".join([*lines, "a parameter\tmissing\n"]).encode()


def _announce(number: int, model: "Model | None") -> None:
    """A model that is gone needs no number, and one that is being linked gets it from there."""
    units = [] if model is None else model.units
    for unit in units:
        for group in unit.groups:
            group.set_name(unit.name, number, len(units), rename=False)
