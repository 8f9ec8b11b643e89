"""The marks by which backward finds a unit.

A mark is a hook. The engine runs the newest ready node first, so a mark on a call's newest node
runs before everything that the call recorded, and one on an input runs after all of it. A unit gets
the caller's own tensors, so `retain_grad`, hooks and `autograd.grad` count all their uses.

Ranks may use different inputs and outputs, and so pass different marks. The order of collectives is
kept by time instead: any mark first settles the visits that came after its own.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fsdpc import _C, _compat
from fsdpc._compat import transforms
from fsdpc._units.detours import INPUT, MARKS, Span

clock = itertools.count()
_time = operator.attrgetter("returned_at")


class _TensorHook(functools.partial[None]):
    __torch_unserializable__ = True  # or saving the tensor would warn


class Visit:
    """One use of a unit in a forward. For a list of modules, it spans a call of each."""

    returned_at = source = -1  # if it returns an older tensor: the time, and that node's number
    backward = -1  # the last one that has reached it

    def __init__(self, unit: _C.Unit, is_recorded: bool) -> None:
        """A recomputation is not recorded: its unit stays gathered."""
        self.unit = unit
        self.began = next(clock)
        self.inputs = 0  # how many need a gradient
        self.span = Span(unit) if is_recorded else None

    def watch(self, tensor: torch.Tensor, number: int | None) -> None:
        """Mark an input. `number` is its node's, if that is sure to run after all of the visit."""
        if (span := self.span) is not None:
            node: Any = tensor.grad_fn
            if node is None:
                span.leaves += (id(tensor),)
            else:
                node.metadata[INPUT] = True
            if number is not None and number > span.newest_input:
                span.newest_input = number
        if number is not None:
            with _compat.unseen():
                tensor.register_hook(_TensorHook(self._reach_input, number))
        elif not isinstance(tensor, torch.nn.Parameter):
            # A leaf may outlive any number of graphs.
            with _compat.unseen():
                handle = tensor.register_hook(_TensorHook(_reach_early, weakref.ref(self)))
            weakref.finalize(self, handle.remove)

    def pass_on(self, tensor: torch.Tensor, time: int, watched: bool) -> None:
        """Mark an output that is older than the visit."""
        number = _compat.number_of(tensor.grad_fn)
        self.returned_at, self.source = time, max(self.source, number)
        _bypassed.visits.add(self)
        _bypassed.latest = time
        if not watched:
            self.watch(tensor, number)

    @_compat.hide_from_compiler
    def reach_output(self, time: int, number: int, *_: Any) -> None:
        """Backward is at a node that was there at `time`, when the newest one had that `number`."""
        self.backward = _compat.current_backward()
        if time < _bypassed.latest:
            _bypassed.catch_up(time, number)
        self.unit.reach_output(self, time)
        if self.span is not None:
            self.span.reach_output()

    @_compat.hide_from_compiler
    def _reach_input(self, number: int, gradient: torch.Tensor | None) -> None:
        if self.began < _bypassed.latest and gradient is not None:
            _bypassed.catch_up(self.began, number)
        backward, span = _compat.current_backward(), self.span
        if span is not None and span.entered == backward != self.backward:
            self.backward = backward  # by a detour, and so far the step knows nothing of the visit
            self.unit.reach_output(self, self.began)
        self.unit.reach_input(self)
        node = _compat.current_node()
        if span is not None and self.backward == backward and MARKS not in node.metadata:
            span.reach_input(node)
        if torch.is_grad_enabled():
            self._mark_gradient(gradient)

    def _mark_gradient(self, gradient: torch.Tensor | None) -> None:
        """With create_graph, an input's gradient is the output of a new graph."""
        if gradient is None or self.backward != _compat.current_backward():
            return
        strands = transforms.strands_of([gradient])
        # It may run through any unit that backward is in, whose inputs may never be reached.
        visits = dict.fromkeys([*self.unit.model.visits, self])
        for strand, visit in itertools.product(strands, visits):
            if (node := strand.grad_fn) is not None:
                node.register_prehook(functools.partial(visit.reach_output, next(clock), -1))


def _reach_early(reference: "weakref.ref[Visit]", gradient: torch.Tensor | None) -> None:
    if (visit := reference()) is not None and torch.is_grad_enabled():
        visit._mark_gradient(gradient)


class _Bypassed:
    """The visits that have returned an older tensor, such as an input.

    A rank that uses only that one passes no node of theirs, but must gather and reduce when the
    others do: before it does so for any earlier visit.
    """

    def __init__(self) -> None:
        self.visits: weakref.WeakSet[Visit] = weakref.WeakSet()
        self.latest = -1  # when one of them last returned
        self._backward = -1
        self._ahead: list[tuple[int, weakref.ref[Visit]]] = []  # of that backward, the latest last

    def catch_up(self, time: int, number: int) -> None:
        backward = _compat.current_backward()
        if backward != self._backward:
            self._note(backward)
        while self._ahead and self._ahead[-1][0] > time:
            visit = self._ahead.pop()[1]()
            # Had this backward needed a tensor newer than `number`, it would have been there.
            if visit is not None and visit.backward != backward and visit.source <= number:
                visit.backward = backward
                visit.unit.reach_output(visit, visit.returned_at)

    def _note(self, backward: int) -> None:
        visits = sorted(self.visits, key=_time)
        self._ahead = [(visit.returned_at, weakref.ref(visit)) for visit in visits]
        self._backward = backward


_bypassed = _Bypassed()


def hook(node: Any, reach: Callable[..., None]) -> None:
    """Mark a node. Units that are further in have marked it earlier, but must be reached later."""
    marks = [(reach, node.register_prehook(reach))]
    for inner, handle in node.metadata.get(MARKS, ()):
        handle.remove()
        if inner is not reach:
            marks.append((inner, node.register_prehook(inner)))
    node.metadata[MARKS] = marks


def enclose(hooks: dict[int, Any], count: int, reach: Callable[..., None]) -> None:
    """Keep a unit gathered for the hooks that its forward has put on an input, after its mark."""
    key, *later = list(hooks)[count - 1 :]
    if not all(type(hooks[other]) is _TensorHook for other in later):
        hooks[RemovableHandle(hooks).id], hooks[key] = hooks[key], _TensorHook(reach)


class _Mark(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return grads


def renew(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with a node that is newer than all others, and changes no gradient.

    The uses that it has had so far no longer count as its own.
    """
    if _compat.base_of(tensor) is not None:  # in place, a view's gradient would be copied
        return tensor.view_as(tensor)
    version = _compat.version(tensor)
    with _compat.unseen():
        _Mark.apply(tensor)
    _compat.set_version(tensor, version)  # the values are those that autograd has saved
    return tensor


def feeding_others(
    nodes: Iterable[Any], is_own: Callable[[Any], bool], thorough: bool
) -> tuple[set[Any], bool]:
    """Those of a call's nodes that backward reaches from another of them.

    Also says whether they explain the end of the call: they lead to every node since the oldest of
    them or, unless it is `thorough`, all of them feed the newest.
    """
    wanted = set(nodes)
    if not wanted:
        return set(), False
    numbers = list(map(_compat.number_of, wanted))
    oldest, newest = min(numbers), _compat.nodes_recorded() - 1
    stack, seen = list(wanted), set(wanted)
    feeding: set[Any] = set()
    while stack:
        if not thorough and len(feeding) == len(wanted) - 1:
            return feeding, newest in numbers
        for node, _ in stack.pop().next_functions:
            if node in wanted:
                feeding.add(node)
            elif node not in seen and is_own(node) and _compat.number_of(node) > oldest:
                seen.add(node)
                stack.append(node)
    return feeding, len(seen) > newest - oldest
