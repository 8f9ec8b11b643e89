"""Casting the tensors that go into a unit and come out of it, wherever they are held.

Containers are cast both ways, in copies. Other objects may be state that their owner updates, as
a cache of keys and values is. So of those only the ones that a call has made are cast, on their way
out, and what was cast there is cast again if it comes back in.
"""

import operator
import weakref
from collections.abc import Collection, Sequence
from itertools import compress, repeat
from typing import Any

import torch

from fsdpc import _compat
from fsdpc._units.containers import Search, Substitution

_dtype, _device = operator.attrgetter("dtype"), operator.attrgetter("device")
_cast_in_objects: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype is dtype or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype)


def unlike(
    tensors: Collection[torch.Tensor], dtype: torch.dtype | None, device: torch.device | None = None
) -> dict[int, torch.Tensor]:
    """By id, those that a cast or a move would change."""
    found: list[torch.Tensor] = []
    if dtype is not None:
        others = list(compress(tensors, map(operator.is_not, map(_dtype, tensors), repeat(dtype))))
        found += filter(torch.Tensor.is_floating_point, others)
    if device is not None:
        found += compress(tensors, map(operator.ne, map(_device, tensors), repeat(device)))
    return dict(zip(map(id, found), found, strict=True))


def note_cast_in_object(tensor: torch.Tensor) -> None:
    _cast_in_objects[id(tensor)] = tensor


class Loan:
    """Gives objects that an `output_dtype` has cast a unit's dtype, for the time of a call."""

    def __init__(self, arguments: Sequence[Any], dtype: torch.dtype) -> None:
        self._arguments = arguments
        self._lent: list[tuple[torch.Tensor, torch.Tensor, int | None]] = []
        if not _cast_in_objects:
            return
        self._arguments = Search(arguments, glance=True, objects=True).objects()
        search = Search(self._arguments, glance=True, objects=True)
        for key, tensor in unlike(search.tensors.values(), dtype).items():
            if key in _cast_in_objects:
                stand_in = tensor.to(dtype)
                self._lent.append((tensor, stand_in, _version(stand_in)))
        Substitution(search, [(old, new) for old, new, _ in self._lent], in_place=True)

    def end(self) -> None:
        """What the call has written to stays, as does what it has replaced."""
        pairs = [(new, old) for old, new, at in self._lent if at == _version(new) is not None]
        if pairs:
            Substitution(Search(self._arguments, glance=True, objects=True), pairs, in_place=True)


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else _compat.version(tensor)
