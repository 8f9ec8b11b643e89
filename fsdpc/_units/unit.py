"""A unit's life as torch sees it: each hook reports to the engine, and does what that says."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fsdpc import _C, _compat
from fsdpc._comm.mesh import DataMesh
from fsdpc._compat import devices, dtensors, transforms
from fsdpc._compat.tensors import is_extended, is_wrapper
from fsdpc._params.bucket import Bucket, Options
from fsdpc._params.slots import Slot
from fsdpc._params.subclasses import SubclassBucket
from fsdpc._units.call import Call
from fsdpc._units.marks import Visit
from fsdpc._units.model import Model
from fsdpc._units.tree import link

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Unit:
    model: Model

    # ---- Setting up

    def __init__(
        self, modules: Sequence[nn.Module], slots: list[Slot], data: DataMesh, options: Options
    ) -> None:
        """Take the slots' shards. The modules stay as they are."""
        self.name = ", ".join(type(module).__name__ for module in modules)
        self._modules = [weakref.ref(module) for module in modules]
        self.data, self.options = data, options
        self.forward_prefetch: list[Unit] = []
        self.backward_prefetch: list[Unit] = []
        self.gathers_in_backward = True
        self.open_reductions = 1
        self._buckets: dict[object, Bucket] = {}
        self._calls: list[Call] = []
        self._visit: Visit | None = None
        self._waiting: set[int] = set()  # the modules of a list that the visit has yet to call
        self._outcome = _C.NO_GRAPH
        self._asked_for = False  # an unshard() is under way
        # The leaves' hook. It is shut while a backward knows that it must reduce the unit.
        self._latch = _C.Latch(functools.partial(_on_gradient, weakref.ref(self)))
        self.is_suspended = False  # its modules are plain ones for now
        self.casts = True  # its policy applies to inputs and outputs
        self._stays_shown = False
        self.set_slots(slots)
        self.ticket = self.buckets[0].comm.roots.add()

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def slots(self) -> Iterator[Slot]:
        return (slot for bucket in self.buckets for slot in bucket.shards.slots)

    def set_slots(self, slots: list[Slot]) -> None:
        """Sort the slots into buckets. The first is always there, on the unit's own mesh."""
        plain = (self.data.shard_group, self.data.replica_group, "plain")
        members: dict[Any, list[Slot]] = {plain: [], **{key: [] for key in self._buckets}}
        for slot in slots:
            members.setdefault(_bucket_key(slot), []).append(slot)
        buckets = {}
        for key, own in members.items():
            data = own[0].sharding.data if own else self.data
            if not own and key != plain:
                continue
            if (bucket := self._buckets.get(key)) is None:
                if key[2] == "extended":
                    bucket = SubclassBucket(data, self.options, self._latch)
                else:
                    bucket = Bucket(data, self.options, key[2] == "borrowed", self._latch)
                bucket.unit = weakref.ref(self)
                bucket.set_name(self.name, 0, rename=False)
            if key not in self._buckets or own != bucket.shards.slots:
                bucket.bind(own)
            buckets[key] = bucket
        self._buckets, self.buckets = buckets, list(buckets.values())
        self.configure()

    def sort_again(self) -> None:
        """Follow shards that have gained or lost `fsdp_pre_all_gather` since they were cut."""
        if any(_bucket_key(s) != key for key, g in self._buckets.items() for s in g.shards.slots):
            self.reshard()
            self.set_slots(list(self.slots()))

    def configure(self, **changes: Any) -> None:
        vars(self.options).update(changes)
        policy = self.options.policy
        self._input_dtype = policy.param_dtype if policy.cast_forward_inputs else None
        for bucket in self.buckets:
            bucket.obey()

    def is_trainable(self) -> bool:
        return any(any(bucket.shards.trainable) for bucket in self.buckets)

    def stays_gathered(self) -> bool:
        """Whether it does so from a forward until its backward."""
        setting = self.buckets[0].core.reshard_after_forward
        return setting == _C.RESHARD_NEVER or (
            setting == _C.RESHARD_UNLESS_ROOT and self.options.root
        )

    @contextlib.contextmanager
    def suspended(self, casts: bool) -> Iterator[None]:
        """Let forwards through, for a caller that gives the modules whole parameters."""
        self.finish_unshard()
        self.is_suspended, self.casts = True, casts
        try:
            yield
        finally:
            self.is_suspended, self.casts = False, True
            self._calls.clear()

    def _link_if_needed(self) -> None:
        """Take in the units and the ties that were added after the root was sharded."""
        model = self.model
        if self.options.root and not model.is_linked and not _compat.in_backward():
            link(self, at_use=True)

    # ---- Gathering and resharding

    def _is_shown(self) -> bool:
        return all(bucket.front.is_shown for bucket in self.buckets)

    def has_copy(self) -> bool:
        return any(map(_has_copy, self.buckets))

    def prefetch(self, purpose: int, asker: str | None) -> bool:
        """Returns whether it has started anything."""
        if (
            self._asked_for
            or self._calls
            or self.is_suspended
            or (purpose == _C.GATHER_FOR_BACKWARD and not self.gathers_in_backward)
        ):
            return False
        idle = [bucket for bucket in self.buckets if not bucket.core.gathered]
        for bucket in idle:
            bucket.prefetch(purpose, asker)
        return bool(idle)

    def cancel_prefetch(self) -> None:
        for bucket in self.buckets:
            if bucket.core.gathering and not self._asked_for:
                bucket.reshard()

    def _gather(self, purpose: int, meanwhile: Callable[[], None] | None = None) -> None:
        if self.is_suspended:
            raise RuntimeError(f"{self.name} is inside fsdpc.gathered; run its backward outside")
        buckets = self.buckets
        try:
            if len(buckets) > 1:
                for bucket in buckets:
                    bucket.prefetch(purpose, None)
                for bucket in buckets[:-1]:
                    bucket.gather(purpose)
            buckets[-1].gather(purpose, meanwhile)
        except Exception:
            with contextlib.suppress(RuntimeError):  # the transport may be what has failed
                self.cancel_prefetch()
            raise
        for bucket in buckets:
            if self._asked_for:
                bucket.core.keep()
            if bucket.shards.was_rebound:
                bucket.shards.was_rebound = self.model.is_linked = False
        self._asked_for = False

    def start_unshard(self) -> None:
        if transforms.are_active():
            return transforms.outside(self.start_unshard)
        if self.is_suspended:
            return None
        self._link_if_needed()
        self._asked_for = True
        for bucket in self.buckets:
            bucket.connect()
            if not bucket.core.overlapping:
                return self.finish_unshard()
            bucket.prefetch(_C.GATHER_FOR_USER, None)
        return None

    def finish_unshard(self) -> None:
        if self._asked_for:
            transforms.outside(self._gather, _C.GATHER_FOR_USER)
            if self._visit is None and not self.in_backward():
                for bucket in self.buckets:
                    bucket.front.lend(openly=True)

    def reshard(self) -> None:
        self._asked_for = False
        for bucket in self.buckets:
            bucket.reshard()

    def free_storage(self) -> None:
        """That of a copy which has been given up."""
        for bucket in self.buckets:
            bucket.free_storage()

    # ---- Forward

    @property
    def in_forward(self) -> bool:
        if self._calls and not _compat.in_backward():
            self._forget_dead_calls(None)
        return bool(self._calls)

    def _open_call(
        self, module: nn.Module | None, arguments: Arguments, dtype: torch.dtype | None
    ) -> Arguments:
        """`module` is None unless torch's hooks are what closes the call."""
        if transforms.are_active():
            return transforms.outside(self._open_call, module, arguments, dtype)
        if self.is_suspended:
            self._calls.append(call := Call(None, module))
            home = devices.input_device(self.data.device) if self.options.root else None
            return call.enter(arguments, dtype if self.casts else None, home, mark=False)
        recomputing = _compat.in_backward()
        if self._calls and not recomputing:
            self._forget_dead_calls(module)
        device = None
        if self.model.lead is None and not recomputing:
            self.model.discard_failed_backward()
            self._link_if_needed()
            self.model.begin_forward(self)
            device = devices.input_device(self.data.device)
        if self._calls:
            self._calls.append(call := Call(None, module))
            if not self._is_shown():
                self._gather(_C.GATHER_FOR_BACKWARD if recomputing else _C.GATHER_FOR_FORWARD)
            return call.enter(arguments, dtype, None, mark=False)

        first = self._visit is None
        if first:
            self._visit, self._outcome = Visit(self), _C.NO_GRAPH
            if len(self._modules) > 1:
                self._waiting = set(map(id, self.modules()))
        self._calls.append(call := Call(self._visit, module))
        if recomputing:  # activation checkpointing
            self.expect_gradients()
            self._gather_for_backward()
        elif first or not self._is_shown():
            prefetcher, ahead = self.model.prefetcher, None
            if prefetcher.has_work:
                prefetcher.arrive(self)
                ahead = functools.partial(prefetcher.look_ahead, self, self.model.lead)
            self._gather(_C.GATHER_FOR_FORWARD, ahead)
        return call.enter(arguments, dtype, device, mark=first)

    def _forget_dead_calls(self, entered: nn.Module | None) -> None:
        module = self._calls[0].module
        if module is not None and _compat.calls_on_stack(module) <= (module is entered):
            self.model.forget_calls()

    def _finish_call(self, output: Any, dtype: torch.dtype | None) -> Any:
        call = self._calls[-1] if self._calls else Call(None, None)
        copies = [c for g in self.buckets if g.memory and g.core.gathered for c in g.memory.copies]
        return call.leave(output, dtype if self.casts else None, copies, self.is_trainable)

    @_compat.hide_from_compiler
    def before_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        return self._open_call(module, (args, kwargs), self._input_dtype)

    @_compat.hide_from_compiler
    def after_forward(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return self._finish_call(output, self.options.policy.output_dtype)

    @_compat.hide_from_compiler
    def close_call(self, module: nn.Module | None, *_: Any) -> None:
        """Runs whether forward returned or raised."""
        if transforms.are_active():
            transforms.outside(self.close_call, module)
            return
        if not self._calls:
            return
        self._outcome |= self._calls.pop().outcome
        if self._calls or self.is_suspended:
            return
        model = self.model
        if _compat.in_backward():
            self._outcome = _C.RECOMPUTED
        self._waiting.discard(id(module))
        if not self._waiting or module is None or self._outcome == _C.RECOMPUTED:
            self.end_visit()
        elif self not in model.unfinished:
            model.unfinished.append(self)
        if model.lead is self and self._outcome != _C.RECOMPUTED:
            model.end_forward(has_graph=self._outcome != _C.NO_GRAPH)

    def end_visit(self) -> None:
        if self._visit is None:
            return
        self._visit, outcome = None, self._outcome
        if self._waiting and outcome == _C.MARKED_GRAPH:  # the parent may have read their weights
            outcome |= _C.HIDDEN_GRAPH
        # Under a reentrant checkpoint, a forward without a graph has a backward all the same.
        counts = outcome != _C.RECOMPUTED and (outcome != _C.NO_GRAPH or self.model.is_training)
        for bucket in self.buckets:
            bucket.open_uses += counts
            if bucket.core.end_forward(outcome):
                bucket.reshard(until_backward=outcome != _C.NO_GRAPH)
            elif outcome != _C.RECOMPUTED and bucket.front.is_shown:
                bucket.front.awaits_backward |= outcome != _C.NO_GRAPH
                bucket.front.lend()

    def forget_calls(self) -> None:
        self._calls.clear()
        self._visit = None

    @_compat.hide_from_compiler
    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Treat a method of one of the unit's modules as a forward."""
        try:
            args, kwargs = self._open_call(None, (args, kwargs), self._input_dtype)
            return self._finish_call(method(*args, **kwargs), self.options.policy.output_dtype)
        finally:
            self.close_call(None)

    # ---- Backward

    def expect_gradients(self) -> None:
        for bucket in self.buckets:
            bucket.core.expect_gradients()
        self.model.join_backward()
        self._latch.shut = True

    def open_visits(self) -> Iterable[Visit]:
        """Those that backward is in, of any unit of the model."""
        return self.model.visits

    def in_backward(self) -> bool:
        return any(visit.unit is self for visit in self.model.visits)

    def _gather_for_backward(self) -> None:
        for bucket in self.buckets:
            if not (bucket.front.is_shown and bucket.core.gathered):
                self._gather(_C.GATHER_FOR_BACKWARD)
                break

    @contextlib.contextmanager
    def half_backward(self) -> Iterator[None]:
        """Around a pipeline's backward for the inputs or for the weights alone, without sync.

        It looks the leaves up in the modules, and adds to their `.grad` by hand.
        """
        self._gather_for_backward()
        self._stays_shown = True
        try:
            yield
        finally:
            self._stays_shown = False
        self.model.reductions.start(self.buckets)
        self.model.note_unsynced()
        for bucket in self.buckets:
            if bucket.front.is_shown:
                bucket.front.lend()

    @_compat.hide_from_compiler
    def reach_output(self, visit: Visit, time: int) -> None:
        model = self.model
        model.join_backward()
        model.pass_newer_visits(self, time)
        prefetcher = model.prefetcher
        for bucket in self.buckets:
            bucket.core.begin_backward()
        self._latch.shut = True
        first = visit not in model.visits
        if first:
            model.visits[visit] = None
        if looks_ahead := first and prefetcher.has_work:
            prefetcher.arrive(self)
        if self.gathers_in_backward:
            self._gather_for_backward()
        if looks_ahead:
            prefetcher.look_ahead(self, None)

    @_compat.hide_from_compiler
    def reach_input(self, visit: Visit) -> None:
        model = self.model
        if visit in model.visits:
            self.expect_gradients()
            model.pass_newer_visits(self, visit.began)
            del model.visits[visit]
            self.end_backward()

    @_compat.hide_from_compiler
    def reach_loan(self, *_: Any) -> None:
        """Backward is at a use of a gathered parameter outside the unit's forward."""
        self.expect_gradients()
        transforms.outside(self._gather_for_backward)

    def end_backward(self, release: bool = True, whole: bool = False, spent: bool = False) -> None:
        """Backward has passed the unit or, with `whole`, has ended."""
        self._latch.shut = False
        create_graph = torch.is_grad_enabled()
        owing = []
        # Its parameters go first, to make room for the reduction's buffer.
        for bucket in self.buckets:
            core = bucket.core
            if core.owes_reduction() or bucket.reducer.owes_reduction():
                owing.append(bucket)
            free = core.end_backward(create_graph, spent)
            bucket.open_uses = 0 if whole else bucket.open_uses - 1
            if bucket.open_uses > 0 and self.options.hook is not None:
                core.expect_gradients()  # the hook waits for one more reduction
            if not release or self._calls or self._stays_shown:
                continue
            if free and core.gathered:
                bucket.reshard()
            elif whole and core.gathered:
                front = bucket.front
                front.awaits_backward = front.was_swapped = False
                if front.is_shown:
                    front.lend()
        if owing:
            if not self.options.all_reduce or not self.options.sync:
                self.model.note_unsynced()
            self.model.reductions.start(owing)

    def discard_backward(self, also_unsynced: bool) -> None:
        self._latch.shut = False
        for bucket in self.buckets:
            bucket.discard_backward(also_unsynced)
        if not self._calls:
            self.reshard()


def _has_copy(bucket: Bucket) -> bool:
    return bucket.core.gathered or bucket.core.gathering


def _bucket_key(slot: Slot) -> tuple[Any, Any, str]:
    data, local = slot.sharding.data, dtensors.local_of(slot.shard)
    extended = is_extended(local) or is_wrapper(local)
    kind = "extended" if extended else "borrowed" if slot.is_borrowed else "plain"
    return data.shard_group, data.replica_group, kind


def _on_gradient(reference: "weakref.ref[Unit]") -> None:
    """Catches the gradients that reach a parameter by a way that passes no mark."""
    if (unit := reference()) is not None:
        unit.expect_gradients()
