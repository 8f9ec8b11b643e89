"""One call of a unit's forward: its casts, and the marks by which backward finds the unit.

A mark is a hook on an autograd node, or a node that changes no gradient. The engine runs the newest
ready node first, so a mark on an output runs before everything that the call recorded, side losses
included, and a mark on an input runs after all of it. Marks never break the bond between a tensor
and its views, so in-place edits mean what they would without them.

An input always gets a node of its own. Its producer's would be cheaper, but `autograd.grad` stops
short of that one, and only the ranks that had recorded nothing in between could use it.

A call knows its own nodes by their numbers. But each thread counts for itself, and on a GPU
activations are recomputed on autograd's thread, so it also notes the nodes that it finds there.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Protocol

import torch

from fsdpc import _C, _compat
from fsdpc._containers import Substitution, find_tensors, may_change, tensors_hidden_in

_clock = itertools.count()
_TABLES = frozenset(vars(torch.nn.Module()))
# Those whose calls have been searched for tensors beyond their arguments and outputs.
_searched_widely: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


class Listener(Protocol):
    def reach_output(self, visit: "Visit", time: int) -> None: ...
    def reach_input(self, visit: "Visit", last: bool) -> None: ...
    def open_visits(self) -> Iterable["Visit"]: ...


class Visit:
    """One use of a unit in a forward. For a list of modules, it spans a call of each."""

    def __init__(self, unit: Listener) -> None:
        self.unit = unit
        self.began = next(_clock)
        self.inputs = 0  # how many are marked
        self.returned_input: int | None = None  # the time, if an input's mark is an output's too

    def _reach_output(self, time: int, *_: Any) -> None:
        self.unit.reach_output(self, time)

    def _reach_input(self, last: bool, gradients: Sequence[torch.Tensor | None]) -> None:
        if self.returned_input is not None and not last:
            self.unit.reach_output(self, self.returned_input)
        self.unit.reach_input(self, last)
        if torch.is_grad_enabled():  # with create_graph, these are the outputs of a new graph
            # It may run through any unit that backward is in, whose inputs may never be reached.
            visits = dict.fromkeys([*self.unit.open_visits(), self])
            for gradient, visit in itertools.product(gradients, visits):
                if gradient is not None and (node := gradient.grad_fn) is not None:
                    node.register_prehook(functools.partial(visit._reach_output, next(_clock)))


class _Mark(torch.autograd.Function):
    """Marks in place, so the tensor keeps its identity, its hooks and its attributes."""

    @staticmethod
    def forward(ctx: Any, reach: Callable[[], None], tensor: torch.Tensor) -> torch.Tensor:
        ctx.reach = reach
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.reach()
        return None, *grads


def _mark_in_place(tensor: torch.Tensor, reach: Callable[..., None]) -> None:
    version = _compat.version(tensor)
    _Mark.apply(reach, tensor)
    _compat.set_version(tensor, version)  # the values are those that autograd has saved


def _hook(node: Any, reach: Callable[..., None]) -> None:
    node.register_prehook(reach)
    node.metadata[_hook] = True


def _marked_view(tensor: torch.Tensor, reach: Callable[..., None]) -> torch.Tensor:
    view = tensor.view_as(tensor)
    assert view.grad_fn is not None
    view.grad_fn.register_prehook(reach)
    return view


def _cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or tensor.dtype is dtype or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype)


class Call:
    _inputs: Substitution | None = None
    _arguments: Any = None
    _first_node = _first_own_node = 0
    _earlier_nodes: Container[Any] = ()
    outcome = _C.NO_GRAPH  # also if forward raises

    def __init__(self, visit: Visit | None, module: torch.nn.Module | None) -> None:
        """`visit` is None for a call inside another of the unit, which needs no marks of its own.

        `module` is None if the call is sure to be closed, even after Ctrl-C.
        """
        self._visit = visit if torch.is_grad_enabled() else None
        self.module = module
        self._holders: list[Any] = []  # containers in which forward may leave tensors
        self._marked: list[tuple[torch.Tensor, int, Any]] = []

    def enter(
        self, arguments: Any, dtype: torch.dtype | None, device: torch.device | None, mark: bool
    ) -> Any:
        """The arguments as forward should see them."""
        visit = self._visit if mark else None
        found: dict[int, torch.Tensor] = {}
        nested = False
        if visit is not None or dtype is not None or device is not None:
            args, kwargs = arguments
            for value in (*args, *kwargs.values()):
                if isinstance(value, torch.Tensor):
                    found[id(value)] = value
                elif value is not None:
                    nested = True
                    find_tensors(value, found)
                    if visit is not None and may_change(value):
                        self._holders.append(value)
        if self._visit is not None and (self._holders or _compat.in_backward()):
            self._note_earlier_nodes(arguments, dict(found))
        self._first_node = _compat.nodes_recorded()
        pairs = []
        for original in found.values():
            tensor = _cast(original if device is None else original.to(device), dtype)
            if visit is not None and tensor.requires_grad and tensor.layout is torch.strided:
                base = _compat.base_of(tensor)
                producer = (tensor if base is None else base).grad_fn
                tensor = _marked_view(tensor, functools.partial(visit._reach_input, False))
                self._marked.append((tensor, _compat.version(tensor), producer))
                visit.inputs += 1
            if tensor is not original:
                pairs.append((original, tensor))
        self._first_own_node = _compat.nodes_recorded()
        if nested:
            self._inputs = Substitution(pairs)
            arguments = self._inputs.apply(arguments)
        elif pairs:
            new = {id(original): tensor for original, tensor in pairs}
            args, kwargs = arguments
            arguments = (
                tuple(map(new.get, map(id, args), args)),
                kwargs and {key: new.get(id(value), value) for key, value in kwargs.items()},
            )
        self._arguments = arguments
        return arguments

    def _note_earlier_nodes(self, arguments: Any, found: dict[int, torch.Tensor]) -> None:
        if not found:
            find_tensors(arguments, found)
        module = self.module
        if module is not None and module in _searched_widely and _compat.in_backward():
            find_tensors([_attributes(module), tensors_hidden_in(arguments)], found)
        bases = [base for base in map(_compat.base_of, found.values()) if base is not None]
        self._earlier_nodes = {tensor.grad_fn for tensor in (*found.values(), *bases)}

    def leave(
        self,
        output: Any,
        dtype: torch.dtype | None,
        gathered: Sequence[torch.Tensor],
        is_trainable: Callable[[], bool],
    ) -> Any:
        """The output as the caller should see it. `gathered` has a view of each gathered copy."""
        recorded = _compat.nodes_recorded() != self._first_own_node
        found: dict[int, torch.Tensor] = {}
        if searched := isinstance(output, torch.Tensor):
            found[id(output)] = output
        else:
            searched = find_tensors(output, found) and bool(found)
        if self._inputs is not None:
            self._inputs.write_back()

        results = []
        for tensor in found.values():
            result = _cast(tensor, dtype)
            for copy in gathered:
                if _compat.shares_storage(result, copy):  # it must outlive the gathered copy
                    result = result.clone()
            results.append(result)
        if (visit := self._visit) is not None:
            reach = functools.partial(visit._reach_output, next(_clock))
            if ends_here := len(results) == 1 and self._is_free(results[0]):
                _hook(results[0].grad_fn, reach)
                self.outcome = _C.MARKED_GRAPH
            else:
                ends_here = self._mark_outputs(results, visit, reach)
            if not ends_here and recorded and self.module is not None:
                self._holders += _attributes(self.module)  # where side losses are kept
            if recorded and not searched:
                self._holders += tensors_hidden_in((output, self._arguments))
            if recorded and not (ends_here and searched) and self.module is not None:
                _searched_widely.add(self.module)
            if recorded and self._holders:
                self._mark_deposits(found, reach)
            for tensor, version, producer in self._marked:
                # An edit in place leads backward past the input's mark, straight to its producer.
                if producer is not None and _compat.version(tensor) != version:
                    producer.register_prehook(functools.partial(visit._reach_input, True))
            unmarked = self.outcome == _C.NO_GRAPH and (self._marked or is_trainable())
            if recorded and (unmarked or not searched):
                self.outcome |= _C.HIDDEN_GRAPH
        if isinstance(output, torch.Tensor):
            return results[0]
        return Substitution(zip(found.values(), results, strict=True)).apply(output)

    def _mark_outputs(
        self, results: list[torch.Tensor], visit: Visit, reach: Callable[..., None]
    ) -> bool:
        """Puts the marked tensors in the results' places. Returns whether one was made last."""
        nodes = [result.grad_fn for result in results]
        newest = _compat.nodes_recorded() - 1
        ends_here = newest in map(_compat.number_of, filter(self._is_new, nodes))
        feeding = _feeding_others(nodes, self._is_new)
        for i, node in enumerate(nodes):
            if node is None:
                continue
            self.outcome = _C.MARKED_GRAPH
            result, base = results[i], _compat.base_of(results[i])
            # After an edit in place, a view's history leads to its base and past the view's mark.
            if base is not None and (origin := base.grad_fn) is not None and origin not in feeding:
                if self._is_own(origin) and (ends_here or node in feeding or base.retains_grad):
                    _hook(origin, reach)
                elif node not in feeding and self._is_new(origin):
                    _mark_in_place(base, reach)  # to run before a side loss, which is newer
            if node in feeding:
                # A new node would hide its uses inside the unit from retain_grad and autograd.grad.
                if self._is_own(node):
                    _hook(node, reach)
                else:  # a rank that uses only this one must still gather when the others do
                    visit.returned_input = next(_clock)
            elif self._is_free(result):
                _hook(node, reach)
            elif base is None:
                _mark_in_place(result, reach)
            else:  # a mark in place on a view would copy its gradient
                results[i] = _marked_view(result, reach)
        return ends_here

    def _mark_deposits(self, returned: dict[int, torch.Tensor], reach: Callable[..., None]) -> None:
        """What forward has left in a container, an object or a module is an output too."""
        found: dict[int, torch.Tensor] = {}
        find_tensors(self._holders, found)
        for key, tensor in found.items():
            node = tensor.grad_fn
            if key not in returned and node is not None and self._is_own(node):
                _hook(node, reach)

    def _is_free(self, result: torch.Tensor) -> bool:
        """Whether a hook on its node would run first, as a new node would: a mark for less work."""
        node: Any = result.grad_fn
        return (
            node is not None
            and _compat.base_of(result) is None
            and node not in self._earlier_nodes
            and self._first_own_node <= _compat.number_of(node) == _compat.nodes_recorded() - 1
            and not _compat.hooks_of(result)
            and _hook not in node.metadata  # an inner unit's, which must run second
        )

    def _is_new(self, node: Any) -> bool:
        """Whether this call has made it: in forward, or to cast or mark an input."""
        return (
            node is not None
            and self._first_node <= _compat.number_of(node) < _compat.nodes_recorded()
            and node not in self._earlier_nodes
        )

    def _is_own(self, node: Any) -> bool:
        return self._is_new(node) and _compat.number_of(node) >= self._first_own_node


def _attributes(module: torch.nn.Module) -> list[Any]:
    """What a module and those below it hold, other than torch's own tables."""
    return [
        value
        for layer in module.modules()
        for name, value in vars(layer).items()
        if name not in _TABLES
    ]


def _feeding_others(nodes: list[Any], is_new: Callable[[Any], bool]) -> set[Any]:
    """Those of the new nodes that backward reaches from another of them."""
    wanted = set(filter(is_new, nodes))
    if len(wanted) < 2:
        return set()
    oldest = min(map(_compat.number_of, wanted))
    stack, seen = list(wanted), set(wanted)
    feeding: set[Any] = set()
    while stack and len(feeding) < len(wanted) - 1:
        for node, _ in stack.pop().next_functions:
            if not is_new(node) or _compat.number_of(node) < oldest:
                continue
            if node in wanted:
                feeding.add(node)
            elif node not in seen:
                seen.add(node)
                stack.append(node)
    return feeding
