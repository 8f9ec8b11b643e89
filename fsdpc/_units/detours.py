"""Backwards that enter a unit past its marks: by a hooked layer's output, or a borrowed weight.

Each visit notes the *span* of node numbers that it records. Backward scouts what lies between the
marks, and a way into a span gets a hook that gathers the unit. It puts off scouting inside the
innermost units for as long as it goes from each span to a mark of the one before.

Another thread's nodes may have the same numbers, as on a GPU those of `create_graph` do. That costs
a needless gather, but only in a graph that provably leads to a unit: all ranks serve in those.
"""

import bisect
import functools
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fsdpc import _C, _compat
from fsdpc._params.leaves import slot_of_leaf

MARKS = "fsdpc.marks"  # in a node's metadata
INPUT = "fsdpc.input"  # the same, for a unit's input
_MOST = 4096  # spans
_PATIENCE = 256  # backwards, after which a forward that none has spent is forgotten
# If all forwards are spent, a graph that meets none within so many nodes is another model's.
_GLANCE = 32
_first, _end = operator.attrgetter("first"), operator.attrgetter("end")
_is_spent = operator.attrgetter("forward.is_spent")
_nothing: Callable[[], Any] = type(None)  # as a dead reference gives


class Forward:
    """An outermost visit, with those inside it."""

    is_spent = False
    backwards: int  # that had begun before it


class Span:
    encloses = False
    end: float = math.inf
    newest_input = -1  # the number of that node, if it has a mark
    expected = -1  # the timeline's count of backwards, when one last found a way to its marks
    leaves: tuple[int, ...] = ()  # the ids of the inputs that have no node
    entered = -1  # the last backward to come in by a detour
    last: "Callable[[], Span | None]" = _nothing  # to end before this one did

    def __init__(self, unit: _C.Unit) -> None:
        self.first, self.unit = _compat.nodes_recorded(), weakref.ref(unit)
        self.timeline = timeline = _thread.timeline
        self.outer = timeline.open[-1] if timeline.open else None
        if self.outer is None:
            self.forward: Forward = timeline.begin_forward()
        else:
            self.forward, self.outer.encloses = self.outer.forward, True
        self.previous = timeline.latest
        if len(timeline.spans) > 2 * _MOST:
            del timeline.spans[:-_MOST]
        timeline.spans.append(self)
        timeline.open.append(self)

    def enclosing(self) -> list["Span"]:
        """Itself, and those that it lies wholly inside."""
        found, span = [self], self.outer
        while span is not None:
            if span.end >= self.end:
                found.append(span)
            span = span.outer
        return found

    def enter(self, *_: Any) -> None:
        if (unit := self.unit()) is not None and self.end < math.inf:  # or it is gathered anyway
            self.entered = _compat.current_backward()
            unit.reach_use()
            if torch.is_grad_enabled():
                self.timeline.in_new_graph.add(self)

    def reach_output(self) -> None:
        """The units around this one may have been passed by, and have lent it their weights."""
        node, outer, timeline = _compat.current_node(), self.outer, self.timeline
        if not self.forward.is_spent:
            self.forward.is_spent = not _compat.backward_keeps_graph()
        while outer is not None:
            unit = outer.unit()
            if unit is not None and not unit.in_backward and _compat.number_of(node) < outer.end:
                outer.enter()
            outer = outer.outer
        scout = timeline.scout()
        if scout is None or scout.backward != _compat.current_backward():
            scout = timeline.begin_scouting()
        if self.encloses:
            scout.walk([node], self, running=True)
            scout.go_on_to(self.last(), self)
        else:
            scout.put_off.append((node, self))
            if (previous := self.previous()) is not None and previous.end > self.newest_input + 1:
                scout.go_on_to(previous, self)

    def reach_input(self, node: Any) -> None:
        """For one that has no marks."""
        if (scout := self.timeline.scout()) is not None:
            scout.walk([node], self, running=True)
            scout.go_on_to(self.previous(), self)


class Timeline:
    """One thread's spans, since each thread numbers its nodes by itself."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.open: list[Span] = []
        self.latest: Callable[[], Span | None] = _nothing  # to have ended
        self.scout: Callable[[], Scout | None] = _nothing
        self.in_new_graph: set[Span] = set()  # entered by a detour with `create_graph`
        self.backwards = self._tidied_after = 0

    def begin_forward(self) -> Forward:
        if self._tidied_after < self.backwards:
            self._tidied_after, oldest = self.backwards, self.backwards - _PATIENCE
            waiting = (span for span in self.spans if not span.forward.is_spent and span.unit())
            self.spans = [span for span in waiting if span.forward.backwards >= oldest]
            self.latest = weakref.ref(max(self.spans, key=_end)) if self.spans else _nothing
        forward = Forward()
        forward.backwards = self.backwards
        return forward

    def begin_scouting(self) -> "Scout":
        """The engine holds the scout, and so its nodes, for as long as the backward runs."""
        _compat.call_at_end_of_backward(scout := Scout(self))
        self.scout = weakref.ref(scout)
        return scout

    def spans_at(self, number: int) -> list[Span]:
        """Those that have ended, the outermost first."""
        index, found = bisect.bisect(self.spans, number, key=_first), []
        span = self.spans[index - 1] if index else None
        while span is not None:
            if number < span.end < math.inf:
                found.append(span)
            span = span.outer
        return found[::-1]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.timeline = Timeline()


_thread = _Thread()


def close_spans() -> None:
    """Those of the visits that have ended. A list's may outlast its calls."""
    timeline = _thread.timeline
    for span in timeline.open[::-1]:
        if (unit := span.unit()) is None or not unit.is_visited:
            span.end, span.last = _compat.nodes_recorded(), timeline.latest
            timeline.latest = weakref.ref(span)
            timeline.open.remove(span)


class Scout:
    def __init__(self, timeline: Timeline, limit: float = math.inf) -> None:
        self.backward, self._timeline = _compat.current_backward(), timeline
        self.put_off: list[tuple[Any, Span]] = []  # innermost units' outputs
        self._seen: set[Any] = set()
        self._limit = limit  # of nodes, until it finds a span

    def __call__(self) -> None:
        """Backward has ended."""

    def go_on_to(self, following: Span | None, span: Span) -> None:
        """Unless a mark of the next span is sure to come, any node so far may lead into that."""
        if following is None or following.expected == self._timeline.backwards:
            return
        if following.forward is span.forward or not following.forward.is_spent:
            while self.put_off:
                node, origin = self.put_off.pop()
                self.walk([edge[0] for edge in node.next_functions], origin)

    def walk(self, nodes: Iterable[Any], origin: Span | None, running: bool = False) -> None:
        """Up to the next marks, from nodes of `origin`, or from the one that is `running`."""
        timeline = self._timeline
        known = [] if origin is None else origin.enclosing()
        stack, guards = [(node, known) for node in nodes], []
        while stack and len(self._seen) < self._limit:
            node, known = stack.pop()
            if node is None or (node in self._seen and not running):
                continue
            self._seen.add(node)
            spans = timeline.spans_at(_compat.number_of(node))
            if spans:
                self._limit = math.inf
            if spans and not running and MARKS in node.metadata:
                for span in spans:
                    span.expected = timeline.backwards
                continue
            for span in spans:
                if span in known:
                    continue
                if running:
                    span.enter()
                elif span not in node.metadata:
                    guards.append((node, span))
            stack += [(edge[0], spans) for edge in node.next_functions]
            running = False
        if guards and (origin is not None or self._has_met_a_unit({span for _, span in guards})):
            for node, span in guards:
                node.metadata[span] = node.register_prehook(span.enter)

    def _has_met_a_unit(self, spans: set[Span]) -> bool:
        inputs = {leaf for span in spans for leaf in span.leaves}
        for node in self._seen:
            if MARKS in node.metadata or INPUT in node.metadata:
                return True
            leaf = None if node.next_functions else getattr(node, "variable", None)
            if leaf is not None and (id(leaf) in inputs or slot_of_leaf(leaf) is not None):
                return True
        return False


@_compat.hide_from_compiler
def _begin_backward(roots: Iterable[Any]) -> None:
    timeline = _thread.timeline
    if timeline.spans and not _compat.in_backward():
        timeline.backwards += 1
        if timeline.backwards - timeline.spans[-1].forward.backwards <= _PATIENCE:
            limit = _GLANCE if all(map(_is_spent, timeline.spans)) else math.inf
            Scout(timeline, limit).walk(roots, None)


@_compat.hide_from_compiler
def _end_backward(gradients: Iterable[Any]) -> None:
    """The graph of those that `autograd.grad` returns reads the same units."""
    timeline = _thread.timeline
    spans, timeline.in_new_graph = timeline.in_new_graph, set()
    for span, node in itertools.product(sorted(spans, key=_first), filter(None, gradients)):
        node.register_prehook(span.enter)


@functools.cache
def scout_backwards() -> None:
    _compat.around_backwards(_begin_backward, _end_backward)
