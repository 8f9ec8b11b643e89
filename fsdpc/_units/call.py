"""One call of a unit's forward: what it casts, and where it puts its marks.

A call knows its own nodes by their numbers. But each thread counts for itself, and on a GPU
activations are recomputed on autograd's thread, so it also notes the nodes that it finds there.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from itertools import compress, filterfalse, repeat
from typing import Any

import torch

from fsdpc import _C, _compat
from fsdpc._compat import transforms
from fsdpc._units.casts import Loan, cast, note_cast_in_object, unlike
from fsdpc._units.containers import Search, Substitution, ends_of, named_by
from fsdpc._units.marks import Visit, clock, enclose, feeding_others, hook, renew

Tensors = dict[int, torch.Tensor]  # by id
Reach = Callable[..., None]

# How many older tensors in containers get a mark. One is enough, if backward reaches it.
_WATCHED = 8
_TABLES = frozenset(vars(torch.nn.Module()))
_node_of = operator.attrgetter("grad_fn")
_needs_gradient = operator.attrgetter("requires_grad")
_is_cpu = operator.attrgetter("is_cpu")
# Those whose calls have been searched for tensors beyond their arguments and outputs.
_searched_widely: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


class Call:
    _arguments: Any = ()  # as forward sees them
    _has_holders = False  # in which forward may leave tensors
    _copies: Substitution | None = None
    _loan: Loan | None = None
    _first_node = 0
    _earlier_nodes: Container[Any] = ()
    _is_transformed = False
    _visit: Visit | None = None
    outcome = _C.RAISED  # until forward has returned

    def __init__(self, module: torch.nn.Module | None) -> None:
        """`module` is None if the call is sure to be closed, even after Ctrl-C."""
        self.module = module
        self._inputs: list[tuple[torch.Tensor, Any]] = []  # and their nodes
        self._watched: dict[int, tuple[Any, int]] = {}  # by id: an input's hooks, and how many

    # ---- Going in

    def enter(
        self,
        arguments: Any,
        dtype: torch.dtype | None,
        device: torch.device | None,
        visit: Visit | None,
        mark: bool,
    ) -> Any:
        """The arguments as forward should see them. A call inside another has no `visit`."""
        self._visit = visit if torch.is_grad_enabled() else None
        if transforms.are_in_use():
            self._is_transformed = True
            if mark and transforms.is_tracing():
                raise RuntimeError(
                    f"{type(self.module).__name__} is sharded, so a trace of it, such as "
                    "torch.func.linearize makes, would outlive its gathered parameters; use "
                    "torch.func.jvp, or trace and run inside fsdpc.gathered(model)"
                )
        args, kwargs = self._arguments = arguments
        converts = dtype is not None or device is not None
        if self._visit is None and not converts:
            return arguments
        found: Tensors = {}
        others = []
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor):
                found[id(value)] = value
            elif value is not None:
                others.append(value)
        search = self._search_arguments(others, found, dtype, device) if others else None
        if self._visit is not None and (self._has_holders or _compat.current_backward() >= 0):
            self._note_earlier_nodes(
                [*found.values(), *(search.tensors.values() if search else ())]
            )

        inputs, pairs = [], []
        for original in found.values():
            tensor = original if device is None else original.to(device)
            if dtype is not None:
                tensor = cast(tensor, dtype)
            if mark and self._visit is not None and tensor.is_leaf and tensor.requires_grad:
                tensor = _recomputed(tensor)
            inputs.append(tensor)
            if tensor is not original:
                pairs.append((original, tensor))
        if pairs:
            if search is not None:
                self._copies = Substitution(search, pairs)
            new = self._copies.stand_ins if self._copies else {id(old): t for old, t in pairs}
            self._arguments = (
                tuple(map(new.get, map(id, args), args)),
                kwargs and {key: new.get(id(value), value) for key, value in kwargs.items()},
            )
        if self._visit is not None:
            self._mark_inputs(inputs, self._visit if mark else None)
        return self._arguments

    def _search_arguments(
        self,
        values: list[Any],
        found: Tensors,
        dtype: torch.dtype | None,
        device: torch.device | None,
    ) -> Search:
        """Add the tensors that need converting, and a few to mark."""
        search = Search(values, glance=dtype is None and device is None)
        self._has_holders = not all(map(isinstance, search.holders(), repeat(tuple)))
        if search.met_objects and dtype is not None:
            self._loan = Loan(values, dtype)
        tensors = search.tensors.values()
        found.update(unlike(tensors, dtype, device))
        for tensor in ends_of(list(filter(_needs_gradient, tensors)), _WATCHED):
            found[id(tensor)] = tensor
        return search

    def _note_earlier_nodes(self, tensors: list[torch.Tensor]) -> None:
        if _compat.in_backward() and self.module in _searched_widely:
            tensors += self._kept_anywhere()
        bases = compress(found := list(map(_compat.base_of, tensors)), _are_there(found))
        self._earlier_nodes = {*map(_node_of, tensors), *map(_node_of, bases)}

    def _mark_inputs(self, inputs: list[torch.Tensor], visit: Visit | None) -> None:
        if self._is_transformed:
            inputs = transforms.strands_of(inputs)
        self._inputs = list(zip(inputs, map(_node_of, inputs), strict=True))
        self._first_node = _compat.nodes_recorded()
        if visit is None:
            return
        on_cpu = all(map(_is_cpu, inputs))
        for tensor, node in self._inputs:
            if tensor.requires_grad:
                # A leaf's node runs as soon as it can, and so may that of another thread.
                number = self._first_node if node is None else _compat.number_of(node)
                in_order = number < self._first_node and tensor.is_cpu is on_cpu
                visit.watch(tensor, number if in_order else None)
                visit.inputs += 1
                hooks = _compat.hooks_of(tensor) if in_order else ()
                self._watched[id(tensor)] = hooks, len(hooks)

    # ---- Coming out

    def leave(
        self,
        output: Any,
        dtype: torch.dtype | None,
        gathered: Sequence[torch.Tensor],
        is_trainable: Callable[[], bool],
    ) -> Any:
        """The output as the caller should see it. `gathered` has a view of each gathered copy."""
        self.outcome = _C.NO_GRAPH
        recorded = _compat.nodes_recorded() != self._first_node
        if self._copies is not None:
            self._copies.write_back()
        if self._loan is not None:
            self._loan.end()
        given = Search(self._given(), glance=True) if self._has_holders else None
        if isinstance(output, torch.Tensor):
            search, searched, found = None, True, {id(output): output}
        else:
            search, searched, found = self._search_output(output, dtype, given)

        results = []
        for tensor in found.values():
            result = tensor if dtype is None else cast(tensor, dtype)
            for copy in gathered:
                values = transforms.innermost(result) if self._is_transformed else result
                if _compat.shares_storage(values, copy):  # it must outlive the gathered copy
                    result = result.clone()
            results.append(result)
        if (visit := self._visit) is not None:
            kept = list(given.tensors.values()) if given else []
            self._mark_outputs(results, kept, visit, None if searched or not recorded else [output])
            unmarked = self.outcome == _C.NO_GRAPH and (self._watched or is_trainable())
            if recorded and (unmarked or not searched):
                self.outcome |= _C.HIDDEN_GRAPH
        if search is None:
            return results[0]
        if all(map(operator.is_, found.values(), results)):
            return output
        pairs = [(a, b) for a, b in zip(found.values(), results, strict=True) if a is not b]
        if not searched and dtype is not None:
            for _, result in pairs:
                note_cast_in_object(result)
        return Substitution(search, pairs).of(output)

    def _search_output(
        self, output: Any, dtype: torch.dtype | None, given: Search | None
    ) -> tuple[Search, bool, Tensors]:
        """Also says whether no tensor can be hidden, and gives those that need any work."""
        if dtype is None and given is not None:
            # A container that is handed from unit to unit may grow with their number.
            search = Search([output], skip=map(id, given.holders()))
            if search.skipped:
                search.add(Search(search.skipped, glance=True))
        else:
            search = Search([output])
        searched = bool(search.tensors) and not search.met_objects
        if search.met_objects and dtype is not None:
            state = Search(self._surroundings(), glance=True, sealed=True).objects()
            search = Search([output], objects=True, skip=map(id, state))
        tensors = list(search.tensors.values())
        if len(tensors) <= _WATCHED or self._is_transformed:
            return search, searched, search.tensors
        recorded = list(compress(tensors, _are_there(map(_node_of, tensors))))
        unrecorded = compress(tensors, map(operator.is_, map(_node_of, tensors), repeat(None)))
        chosen = [*self._own_among(recorded), *ends_of(recorded, _WATCHED), *unrecorded]
        found = dict(zip(map(id, chosen), chosen, strict=True))
        return search, searched, found | unlike(tensors, dtype)

    def _mark_outputs(
        self, results: list[torch.Tensor], kept: list[torch.Tensor], visit: Visit, hiding: Any
    ) -> None:
        """May replace results. `hiding` holds the output, if that may hide further tensors.

        Of the tensors that the caller has `kept`, those that forward has made are outputs too.
        """
        time = next(clock)
        reach = functools.partial(visit.reach_output, time, _compat.nodes_recorded() - 1)
        for tensor, node in self._inputs:
            if tensor.grad_fn is not node:  # edited in place, so the caller holds an output
                kept.append(tensor)
        for hooks, count in self._watched.values():
            if len(hooks) > count:
                enclose(hooks, count, reach)
        plain = hiding is None and not self._is_transformed and len(results) == 1
        if plain and self._is_newest(result := results[0]):
            hook(result.grad_fn, reach)
            # After an edit in place, a view's history leads to its base and past the view's mark.
            if (base := _compat.base_of(result)) is not None and self._is_own(base.grad_fn):
                hook(base.grad_fn, reach)
            self.outcome = _C.MARKED_GRAPH
        else:
            self._give_nodes(results)
            outputs = self._strands(results)
            own = self._own_among(outputs)
            self._mark_older(outputs, own, visit, time)
            used = self._find_uses(own, kept, hiding)
            self._mark_own(results, own, used, set(map(id, kept)), reach)
        for tensor in self._own_among(self._strands(kept)) if kept else ():
            hook(tensor.grad_fn, reach)

    def _give_nodes(self, results: list[torch.Tensor]) -> None:
        """Replace returned inputs by views, where nothing else would lead backward to the unit."""
        recomputing = _compat.in_backward()  # and then the input may be in the first run's graph
        if recomputing or not any(map(_node_of, self._strands(results))):
            for i, result in enumerate(results):
                strands = self._strands([result])
                if recomputing:
                    is_older = len(self._own_among(strands)) < len(strands)
                else:
                    is_older = any(map(self._watched.__contains__, map(id, strands)))
                if is_older and result.layout is torch.strided:
                    results[i] = result.view_as(result)

    def _mark_older(
        self, outputs: list[torch.Tensor], own: list[torch.Tensor], visit: Visit, time: int
    ) -> None:
        mine = set(map(id, own))
        for tensor in outputs:
            if tensor.grad_fn is not None:
                self.outcome = _C.MARKED_GRAPH
                if id(tensor) not in mine and not _compat.in_backward():
                    visit.pass_on(tensor, time, id(tensor) in self._watched)

    def _find_uses(
        self, outputs: list[torch.Tensor], kept: list[torch.Tensor], hiding: Any
    ) -> set[Any]:
        """The nodes that have uses inside the unit, which a new node would hide.

        While some of the graph is unexplained, it looks further for side losses to add to `kept`.
        """
        nodes = list(map(_node_of, outputs))
        used, is_explained = feeding_others(nodes, self._is_own, thorough=False)
        if hiding:
            kept += self._kept_anywhere(hiding)
        if is_explained or _compat.nodes_recorded() == self._first_node:
            return used
        oldest = min(map(_compat.number_of, nodes), default=self._first_node)
        looks = [] if hiding else [self._kept_anywhere, self._kept_on_layers]
        later: list[torch.Tensor] = []
        while True:
            count = len(later)
            later = self._own_among(self._strands(kept), oldest) if kept else []
            if len(later) > count:
                found = [*nodes, *map(_node_of, later)]
                used, is_explained = feeding_others(found, self._is_own, thorough=True)
            if is_explained or not looks:
                break
            kept += looks.pop()()
        if not (is_explained or self._is_transformed or used.isdisjoint(nodes)):
            for tensor in later:  # these must run first then, before a side loss that is not found
                if tensor.grad_fn not in used and _compat.base_of(tensor) is None:
                    renew(tensor)
        return used

    def _mark_own(
        self,
        results: list[torch.Tensor],
        own: list[torch.Tensor],
        used: set[Any],
        held: set[int],
        reach: Reach,
    ) -> None:
        nodes = list(map(_node_of, own))
        newest = _compat.nodes_recorded() - 1
        ends_here = newest in map(_compat.number_of, nodes)
        renewed = {}
        for tensor, node in zip(own, nodes, strict=True):
            base = _compat.base_of(tensor)
            stays = self._is_transformed or node in used
            if base is not None and self._is_own(origin := base.grad_fn):
                as_it_is = stays or ends_here or origin in used or base.retains_grad
                hook(origin if as_it_is else renew(base).grad_fn, reach)
            is_first = _compat.number_of(node) == newest and not _compat.hooks_of(tensor)
            if not (stays or is_first or (base is not None and id(tensor) in held)):
                renewed[id(tensor)] = new = renew(tensor)  # to run before an unknown side loss
                node = new.grad_fn
            hook(node, reach)
        results[:] = map(renewed.get, map(id, results), results)

    # ---- Looking around

    def _given(self) -> list[Any]:
        args, kwargs = self._arguments
        return [*args, *kwargs.values()]

    def _layers(self) -> list[torch.nn.Module]:
        return [] if self.module is None else list(self.module.modules())

    def _surroundings(self) -> list[Any]:
        """Where a forward can keep things: its arguments, its layers, and variables it names."""
        layers = self._layers()
        values = self._given() + _attributes(layers)
        functions = [getattr(kind, "forward", None) for kind in dict.fromkeys(map(type, layers))]
        for layer in layers:
            functions += _compat.forward_hooks_of(layer).values()
        return values + named_by(functions + values)

    def _kept_on_layers(self) -> Collection[torch.Tensor]:
        return self._search_widely(_attributes(self._layers()), sealed=False)

    def _kept_anywhere(self, output: Any = None) -> Collection[torch.Tensor]:
        return self._search_widely([output, *self._surroundings()], sealed=True)

    def _search_widely(self, values: list[Any], sealed: bool) -> Collection[torch.Tensor]:
        if self.module is not None:
            _searched_widely.add(self.module)
        return Search(values, glance=True, sealed=sealed).tensors.values()

    def _strands(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        if self._is_transformed:
            return transforms.strands_of(tensors)
        return list(filter(_needs_gradient, tensors))

    def _is_newest(self, result: torch.Tensor) -> bool:
        """Whether a hook on its node would run before anything else of this call."""
        node: Any = result.grad_fn
        return (
            node is not None
            and node not in self._earlier_nodes
            and self._first_node <= _compat.number_of(node) == _compat.nodes_recorded() - 1
            and not _compat.hooks_of(result)
        )

    def _is_own(self, node: Any) -> bool:
        return (
            node is not None
            and self._first_node <= _compat.number_of(node) < _compat.nodes_recorded()
            and node not in self._earlier_nodes
        )

    def _own_among(self, tensors: list[torch.Tensor], since: int = 0) -> list[torch.Tensor]:
        """Those that this call has computed. The others, which may be many, cost no Python."""
        if since or len(tensors) > _WATCHED:
            tensors = list(compress(tensors, _are_there(map(_node_of, tensors))))
            numbers = map(_compat.number_of, map(_node_of, tensors))
            tensors = list(compress(tensors, map((since or self._first_node).__le__, numbers)))
        return list(compress(tensors, map(self._is_own, map(_node_of, tensors))))


def _attributes(layers: list[torch.nn.Module]) -> list[Any]:
    """What they hold, other than torch's own tables."""
    values: list[Any] = []
    for attributes in map(vars, layers):
        values += map(attributes.get, filterfalse(_TABLES.__contains__, attributes))
    return values


def _are_there(values: Iterable[Any]) -> Iterable[bool]:
    return map(operator.is_not, values, repeat(None))


def _recomputed(leaf: torch.Tensor) -> torch.Tensor:
    """A recomputation's inputs are leaves, and its unit should be freed before backward goes on."""
    return leaf.view_as(leaf) if _compat.in_backward() and leaf.layout is torch.strided else leaf
