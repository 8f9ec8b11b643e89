"""Backwards that enter a unit past its marks: by a hooked layer's output, or a borrowed weight.

A thread notes the *span* of node numbers that each visit records. Backward then scouts what lies
between the marks: from its roots, from the outputs of units that enclose others, and from each
unit's inputs. A way into a span gets a hook that gathers the unit.
"""

import bisect
import functools
import math
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from fsdpc import _C, _compat

MARKS = "fsdpc.marks"  # in a node's metadata
_SCOUTED = "fsdpc.scouted"
_MOST = 4096  # spans
_PATIENCE = 64  # backwards, after which a forward that none has reached is forgotten
_first = operator.attrgetter("first")


class Forward:
    """An outermost visit, with those inside it."""

    is_reached = False
    backwards: int  # that its thread had begun before it


class Span:
    __slots__ = ("encloses", "end", "first", "forward", "outer", "spans", "unit")

    def __init__(self, unit: _C.Unit) -> None:
        self.first, self.end = _compat.nodes_recorded(), math.inf
        self.unit, self.encloses = weakref.ref(unit), False
        self.outer, self.spans = _thread.innermost, _thread.spans
        if self.outer is None:
            self.forward: Forward = _thread.begin_forward()
        else:
            self.forward, self.outer.encloses = self.outer.forward, True
        self.spans.append(self)
        _thread.innermost = self

    def reach_output(self) -> None:
        """The units around this one may have been passed by, and have lent it their weights."""
        self.forward.is_reached, outer = True, self.outer
        while outer is not None:
            if outer.end < math.inf and (unit := outer.unit()) is not None and not unit.in_backward:
                unit.reach_use()
            outer = outer.outer
        if self.encloses:
            self.scout_on(_compat.current_node())

    def scout_on(self, node: Any) -> None:
        """From a node that backward has reached in this span, whatever marks it has."""
        _scout([node], self.spans, self, _compat.current_backward(), node)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.innermost: Span | None = None  # of the open ones
        self.backwards = self._tidied_after = 0

    def begin_forward(self) -> Forward:
        if self._tidied_after < self.backwards:
            self._tidied_after, oldest = self.backwards, self.backwards - _PATIENCE
            waiting = (span for span in self.spans if not span.forward.is_reached and span.unit())
            self.spans[:] = [span for span in waiting if span.forward.backwards >= oldest]
        if len(self.spans) > 2 * _MOST:
            del self.spans[:-_MOST]
        forward = Forward()
        forward.backwards = self.backwards
        return forward


_thread = _Thread()


def close_spans() -> None:
    """Those of the visits that have ended. A list's may outlast its calls."""
    while (span := _thread.innermost) and not ((unit := span.unit()) and unit.is_visited):
        span.end, _thread.innermost = _compat.nodes_recorded(), span.outer


def _inwards(span: Span | None) -> list[Span]:
    return [] if span is None else [*_inwards(span.outer), span]


def _entered(span: Span | None, origin: Span | None) -> list[_C.Unit]:
    """On the way from one to the other. An open span's unit is gathered anyway."""
    known = _inwards(origin)
    units = [each.unit() for each in _inwards(span) if each not in known and each.end < math.inf]
    return [unit for unit in units if unit is not None]


def _scout(
    nodes: Iterable[Any], spans: list[Span], origin: Span | None, backward: object, past: Any = None
) -> None:
    """The units of `origin` and around it are gathered by the time that these nodes run."""
    stack = [(node, origin) for node in nodes]
    while stack:
        node, origin = stack.pop()
        if node is None or not (edges := node.next_functions):
            continue
        notes = node.metadata
        if (MARKS in notes and node is not past) or notes.get(_SCOUTED) == backward:
            continue
        notes[_SCOUTED] = backward
        number = _compat.number_of(node)
        index = bisect.bisect(spans, number, key=_first)
        span = spans[index - 1] if index else None
        while span is not None and span.end <= number:
            span = span.outer
        for unit in _entered(span, origin) if span is not origin else ():
            if node is past:
                unit.reach_use()
            elif unit not in notes:
                notes[unit] = node.register_prehook(functools.partial(_reach_use, unit))
        stack += [(edge[0], span) for edge in edges]


@_compat.hide_from_compiler
def _reach_use(unit: _C.Unit, *_: Any) -> None:
    unit.reach_use()


def _begin_backward(roots: Iterable[Any]) -> None:
    if (spans := _thread.spans) and not _compat.in_backward():
        _thread.backwards += 1
        if _thread.backwards - spans[-1].forward.backwards <= _PATIENCE:  # or it is another model's
            _scout(roots, spans, None, object())


@functools.cache
def scout_backwards() -> None:
    _compat.before_backwards(_begin_backward)
