"""Finding and replacing the tensors in a module's arguments and results.

Users' data may be of any size and depth. So nothing here recurses, and a search takes a whole level
of nesting at a time, in loops that run in C.
"""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import logging
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, islice, repeat
from operator import not_
from typing import Any

import torch

_ATOMS = (type(None), int, float, complex, str, bytes, range, slice, enum.Enum, type)
_TORCH_ATOMS = (torch.dtype, torch.device)
# What leads on to the whole program, and not to a result.
_ENDS = (torch.nn.Module, types.ModuleType, types.FunctionType, types.FrameType, logging.Logger)
_OWN = f"{__package__}."
# The bounds of a glance: its levels, the holders and the items of a level, and a holder's items.
_DEPTH, _HOLDERS, _ITEMS = 12, 512, 4096
_FEWEST, _MOST = 16, 256


# The kinds of values, in the order in which a search may be asked to enter them.
_ATOM, _TENSOR, _END = range(3)
_SEQUENCE, _DICT, _DATACLASS = range(3, 6)  # containers
_DEQUE, _OBJECT, _SEALED = range(6, 9)  # objects; the last can be looked into, but not copied


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> int:
    for bases, kind in (
        (torch.Tensor, _TENSOR),
        (_ATOMS + _TORCH_ATOMS, _ATOM),
        (_ENDS, _END),
        ((tuple, list, set, frozenset), _SEQUENCE),
        (dict, _DICT),
        (collections.deque, _DEQUE),
    ):
        if issubclass(cls, bases):
            return kind
    if cls.__module__.startswith(_OWN):  # a unit leads on to all the others
        return _END
    if dataclasses.is_dataclass(cls):
        return _DATACLASS
    if hasattr(cls, "__del__"):  # a copy would release what the original still uses
        return _SEALED
    try:
        if cls is not types.MappingProxyType:
            _blank(cls)
    except TypeError:  # part of its state is in C
        return _SEALED
    return _OBJECT


def _blank(cls: Any) -> Any:
    base: Any = types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
    return base.__new__(cls)


def ends_of(items: Any, count: int) -> Collection[Any]:
    """At most `count` of the items: the first ones and the last ones."""
    if len(items) <= count:
        return items
    if isinstance(items, set | frozenset):
        return list(islice(items, count))
    last = list(islice(reversed(items), count // 2))
    return [*islice(items, count // 2), *reversed(last)]


class Search:
    """The tensors that some values are or hold."""

    def __init__(
        self,
        values: Sequence[Any],
        *,
        glance: bool = False,
        objects: bool = False,
        sealed: bool = False,
        skip: Iterable[int] = (),
    ) -> None:
        """It enters containers, if asked also `objects` that can be copied and `sealed` ones.

        A `glance` does bounded work: of a long container it takes both ends, where additions are.
        `skip` has the ids of holders to stay out of.
        """
        self.tensors: dict[int, torch.Tensor] = {}
        self.levels: list[list[Any]] = []  # the holders that it has entered, the outermost first
        self.met_objects = False  # that it has not entered, and that may hide more tensors
        self.skipped: list[Any] = []
        last = _SEALED if sealed else _OBJECT if objects else _DATACLASS
        most_holders = _HOLDERS + len(values)
        seen = dict.fromkeys(skip, False)  # and whether it has entered them
        while values:
            kinds = list(map(_kind_of, map(type, values)))
            holders: list[Any] = []
            inner: list[Any] = []
            for kind in dict.fromkeys(kinds):
                if kind == _END or kind > last:
                    self.met_objects = True
                elif kind == _TENSOR:
                    alike = list(compress(values, map(kind.__eq__, kinds)))
                    self.tensors.update(zip(map(id, alike), alike, strict=True))
                elif kind != _ATOM and (not glance or len(self.levels) < _DEPTH):
                    alike = list(compress(values, map(kind.__eq__, kinds)))
                    fresh = dict(zip(map(id, alike), alike, strict=True))
                    for key in seen.keys() & fresh if seen else ():
                        if not seen[key]:
                            self.skipped.append(fresh[key])
                        del fresh[key]
                    seen.update(dict.fromkeys(fresh, True))
                    alike = list(fresh.values())
                    if glance and len(alike) > most_holders:
                        alike = list(ends_of(alike, most_holders))
                    holders += alike
                    inner += _contents(alike, kind, glance)
            if holders:
                self.levels.append(holders)
            values = inner

    def add(self, other: "Search") -> None:
        self.tensors.update(other.tensors)
        known = set(map(id, self.holders()))
        for level in other.levels:
            is_known = map(known.__contains__, map(id, level))
            self.levels.append(list(compress(level, map(not_, is_known))))
        self.met_objects |= other.met_objects

    def holders(self) -> Iterator[Any]:
        return chain.from_iterable(self.levels)

    def objects(self) -> list[Any]:
        """The holders that are no containers."""
        kinds = map(_kind_of, map(type, self.holders()))
        return list(compress(self.holders(), map(_DATACLASS.__lt__, kinds)))


def _contents(holders: list[Any], kind: int, glance: bool) -> Iterable[Any]:
    if kind not in (_SEQUENCE, _DICT, _DEQUE):
        return gc.get_referents(*holders)  # which runs none of their code
    rows: list[Any] = list(map(dict.values, holders)) if kind == _DICT else holders
    if glance and rows:
        width = min(max(_ITEMS // len(rows), _FEWEST), _MOST)
        if max(map(len, rows)) > width:
            rows = list(map(ends_of, rows, repeat(width)))
    return chain.from_iterable(rows)


def named_by(values: Iterable[Any]) -> list[Any]:
    """The globals, and variables of enclosing functions, that the functions among these mention."""
    named = []
    for function in dict.fromkeys([v for v in values if type(v) is types.FunctionType]):
        named += gc.get_referents(*function.__closure__ or ())
        named += map(function.__globals__.get, function.__code__.co_names)
    return named


# ---- Replacing


def _slots(holder: Any) -> Iterator[tuple[Any, Any]]:
    for cls in type(holder).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    yield slot, slot.__get__(holder)
                except AttributeError:  # it is empty
                    continue


def _attributes(holder: Any) -> dict[str, Any]:
    return vars(holder) if type(holder).__dictoffset__ else {}


def _entries(holder: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a holder that can be changed."""
    if isinstance(holder, list | set | collections.deque):
        return list(enumerate(holder))
    if isinstance(holder, dict):
        return list(holder.items())
    return [*_attributes(holder).items(), *_slots(holder)]


def _put(holder: Any, key: Any, item: Any) -> None:
    if isinstance(holder, dict):
        # Some dicts offer their items as attributes, from a second table.
        if (attributes := _attributes(holder)).get(key, holder) is holder.get(key):
            attributes[key] = item
        holder[key] = item
    elif isinstance(holder, list | collections.deque):
        holder[key] = item
    elif isinstance(key, str):
        vars(holder)[key] = item
    else:
        key.__set__(holder, item)


def _copy(holder: Any) -> Any:
    cls: type = type(holder)
    if _kind_of(cls) == _OBJECT:  # `copy` would trip over many a `__getattr__`
        duplicate = _blank(cls)
        for key, item in _entries(holder):
            _put(duplicate, key, item)
        return duplicate
    duplicate = copy.copy(holder)
    if isinstance(holder, dict) and _attributes(holder) is holder:
        duplicate.__dict__ = duplicate
    return duplicate


_FROZEN = (tuple, frozenset, types.MappingProxyType)


def _parts(frozen: Any) -> Sequence[Any]:
    return gc.get_referents(frozen) if type(frozen) is types.MappingProxyType else list(frozen)


def _rebuild(frozen: Any, items: list[Any]) -> Any:
    kind: Any = type(frozen)
    if kind is types.MappingProxyType:
        return kind(*items)
    if not isinstance(frozen, tuple) or kind is tuple or hasattr(kind, "n_fields"):
        return kind(items)
    duplicate = tuple.__new__(kind, items)  # its own constructor may take anything
    new = dict(zip(map(id, frozen), items, strict=True))
    for name, item in _attributes(frozen).items():
        vars(duplicate)[name] = new.get(id(item), item)
    return duplicate


def _leading_to(ids: Iterable[int], levels: list[list[Any]]) -> list[Any]:
    """The holders from which any of those ids can be reached."""
    found: list[Any] = []
    reached, count = set(ids), -1
    while count != len(found) and any(levels):  # a holder may also refer to one further out
        count, rest = len(found), []
        for level in reversed(levels):
            contents = map(map, repeat(id), map(gc.get_referents, level))
            apart = list(map(reached.isdisjoint, contents))
            leading = list(compress(level, map(not_, apart)))
            reached.update(map(id, leading))
            found += leading
            rest.append(list(compress(level, apart)))
        levels = rest
    return found


class Substitution:
    """Puts stand-ins in the place of some tensors, in copies of whatever holds them."""

    def __init__(
        self,
        search: Search,
        pairs: Iterable[tuple[torch.Tensor, torch.Tensor]],
        in_place: bool = False,
    ) -> None:
        """With `in_place`, only the holders that cannot be changed are copied."""
        self._pairs: list[tuple[Any, Any]] = list(pairs)
        new = self.stand_ins = {id(old): stand_in for old, stand_in in self._pairs}
        holders = _leading_to(new, search.levels) if new else []
        frozen = {id(holder): holder for holder in holders if isinstance(holder, _FROZEN)}
        mutable = [holder for holder in holders if id(holder) not in frozen]
        if not in_place:
            for holder in mutable:
                self._add(holder, _copy(holder))
        self._rebuild(frozen)
        self._copies = []
        for holder in mutable:
            target = self.of(holder)
            if isinstance(target, set):
                items = list(map(self.of, target))
                target.clear()
                target.update(items)
            else:
                for key, item in _entries(target):
                    if id(item) in new:
                        _put(target, key, new[id(item)])
            self._copies.append((holder, target, _entries(target)))

    def of(self, value: Any) -> Any:
        return self.stand_ins.get(id(value), value)

    def _add(self, original: Any, stand_in: Any) -> None:
        self._pairs.append((original, stand_in))
        self.stand_ins[id(original)] = stand_in

    def _rebuild(self, waiting: dict[int, Any]) -> None:
        """Each of these needs the stand-ins of its parts first."""
        stack = list(waiting.values())[::-1]
        while stack:
            parts = _parts(frozen := stack[-1])
            if first := [part for part in parts if id(part) in waiting]:
                stack += first
            elif waiting.pop(id(stack.pop()), None) is not None:
                self._add(frozen, _rebuild(frozen, list(map(self.of, parts))))

    def write_back(self) -> None:
        """Repeat on the original containers whatever has been done to their copies."""
        originals = {id(new): old for old, new in self._pairs} if self._copies else {}
        for original, duplicate, before in self._copies:
            after = _entries(duplicate)
            if [(k, id(item)) for k, item in before] == [(k, id(item)) for k, item in after]:
                continue
            after = [(key, originals.get(id(item), item)) for key, item in after]
            if isinstance(original, list):
                original[:] = [item for _, item in after]
            elif isinstance(original, set):
                original.clear()
                original.update(item for _, item in after)
            else:
                if isinstance(original, dict):
                    original.clear()
                for key, item in after:
                    _put(original, key, item)
