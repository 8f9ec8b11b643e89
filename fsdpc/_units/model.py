"""What the units under one root share: where a forward and a backward begin and end."""

import contextlib
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fsdpc import _compat
from fsdpc._compat import transforms
from fsdpc._params.replicas import unify
from fsdpc._units.marks import Visit
from fsdpc._units.optimizer_hooks import unsettled, watch
from fsdpc._units.schedule import Prefetcher, Reductions
from fsdpc._units.strays import average_strays, expect_strays

if TYPE_CHECKING:
    from fsdpc._units.unit import Unit

_began = operator.attrgetter("began")


class Model:
    def __init__(self, units: Sequence["Unit"]) -> None:
        self.units = list(units)
        self.prefetcher, self.reductions = Prefetcher(self.units), Reductions()
        self.reductions.limit = max(unit.open_reductions for unit in units)
        self.is_linked = False  # its units and ties have been looked at since they last changed
        self.is_last_backward = True
        self.may_differ = True  # a bucket has doubts
        self._has_unsynced = False
        # Below a root that is never called, as pipeline stages may be, each lead finalizes alone.
        self._leads: set[Unit] = set()  # of the forwards since each one's last finalization
        self.unfinalized: set[Unit] = set()  # manual ones, of which a backward has ended since
        self.finalizing: dict[Unit, list[Unit]] = {}  # with their units, until the wait
        self.optimizer_event: Any = None
        self.is_training = False  # the last forward began with gradients enabled
        self.has_run = False  # a forward has begun at the root
        self.stream: Any = None  # on which the last forward began
        self.lead: Unit | None = None  # the unit whose call is the outermost of a running forward
        self.unfinished: list[Unit] = []  # lists of modules, of which some have yet to run
        self.visits: dict[Visit, None] = {}  # that backward is in
        self._backward: weakref.ref[_Backward] | None = None
        self._cleaning = threading.RLock()
        self._streams = torch.get_device_module(units[0].data.device)
        watch(self.units)

    # ---- Forward

    def begin_forward(self, lead: "Unit") -> None:
        if self.finalizing:
            self.refuse_while_finalizing(lead, "a forward")
        self._leads.add(lead)
        self.has_run |= lead.options.root
        self.stream = self._streams.current_stream()
        if self.optimizer_event is not None:
            self.optimizer_event.wait()
            self.optimizer_event = None
        self.is_training = training = torch.is_grad_enabled()
        if self.may_differ:
            units = [unit for unit in self.units if not unit.is_suspended]
            done = [unify(bucket, training) for unit in units for bucket in unit.buckets]
            self.may_differ = not all(done) or len(units) < len(self.units)
        self.lead = lead

    def end_forward(self, has_graph: bool) -> None:
        lead, self.lead = self.lead, None
        while self.unfinished:
            self.unfinished.pop().end_visit()
        self.prefetcher.end_pass(lead)
        if not has_graph:
            expect_strays(self.units[0])
            self.free_spares()

    def forget_calls(self) -> None:
        """Torch runs no hook when Ctrl-C interrupts a forward, so its calls stay open till this."""
        self.lead = None
        self.unfinished.clear()
        for unit in self.units:
            unit.forget_calls()
        self.prefetcher.cancel()

    # ---- Backward

    def join_backward(self) -> None:
        """Have the running backward call `end_backward`, once."""
        if (running := self._backward) is not None and running() is None:
            self._discard_failed(running)
        if self._backward is None:
            if _compat.in_compiled_backward():
                raise NotImplementedError(
                    "compiled autograd never tells fsdpc that a backward has ended, so gradients "
                    "would be lost; switch it off, and compile the model or its blocks instead"
                )
            backward = _Backward(self, spent=not _compat.backward_keeps_graph())
            # A failed backward drops its callback. Cleaning up there and then means that on the
            # CPU the user's `except` block already finds the shards in the model.
            self._backward = weakref.ref(backward, self._discard_failed)
            unsettled.add(self)
            _compat.call_at_end_of_backward(backward)

    def pass_newer_visits(self, unit: Any, time: int) -> None:
        """Backward is at a node made at `time`, so it is done with all visits that began later.

        Their inputs' marks normally say so, but a rank may have ignored an input that others used.
        """
        if not (newer := [visit for visit in self.visits if visit.began > time]):
            return
        for visit in sorted(newer, key=_began, reverse=True):
            del self.visits[visit]
            if visit.inputs:
                visit.unit.end_backward()  # type: ignore[attr-defined]
            elif visit.unit is not unit:
                visit.unit.end_backward(release=False)  # type: ignore[attr-defined]

    def end_backward(self, spent: bool) -> None:
        self._start_last_reductions(self.units, spent)
        self._finish_reductions()
        if manual := [unit for unit in (self.units[0], *self._leads) if unit.options.manual]:
            self.unfinalized.update(manual)
        elif self.is_last_backward:
            self.free_spares()
        self._backward = None
        if not (self._has_unsynced or self.finalizing):
            unsettled.discard(self)

    def _finish_reductions(self) -> None:
        self.reductions.finish()
        waiting = average_strays(self.units[0])
        if waiting or self._has_unsynced:
            buckets = [bucket for unit in self.units for bucket in unit.buckets]
            self._has_unsynced = waiting or any(bucket.reducer.unsynced for bucket in buckets)

    def note_unsynced(self) -> None:
        self._has_unsynced = True
        unsettled.add(self)

    def sync(self, wanted: set["Unit"]) -> None:
        """Collective. Reduce what backwards without sync have left in these units."""
        if not self._has_unsynced:
            return
        units = [unit for unit in reversed(self.units) if unit in wanted or unit.options.root]
        before = [(unit.options.sync, unit.options.all_reduce) for unit in units]
        try:
            with self._discarding_on_error():
                for unit in units:
                    unit.configure(sync=True, all_reduce=True)
                    owing = [bucket for bucket in unit.buckets if bucket.reducer.unsynced]
                    for bucket in owing:
                        bucket.open_uses = 0
                    if owing and unit in wanted:
                        self.reductions.start(owing)
                self._finish_reductions()
        finally:
            for unit, (sync, all_reduce) in zip(units, before, strict=True):
                unit.configure(sync=sync, all_reduce=all_reduce)

    def _start_last_reductions(self, units: list["Unit"], spent: bool) -> None:
        """Reduce what is left, in an order that is the same on every rank.

        It is backward's usual order, so that it also fits a rank that has reduced some already.
        """
        self.visits.clear()
        self.prefetcher.end_pass(None)
        self.prefetcher.review()
        for unit in reversed(units):
            unit.end_backward(whole=True, spent=spent)

    # ---- Finalizing by hand

    def start_finalization(self, lead: "Unit", units: list["Unit"]) -> None:
        """Do what the present settings ask of a backward's end, short of the wait."""
        self.refuse_while_finalizing(lead, "finalize_backward")
        with self._discarding_on_error():
            self._start_last_reductions(units, spent=True)
            for unit in units:
                if unit.options.reshard_after_backward:
                    unit.reshard()
        self._leads.discard(lead)
        self.finalizing[lead] = units
        unsettled.add(self)

    def finish_finalization(self, lead: "Unit") -> None:
        self.unfinalized.difference_update(self.finalizing.pop(lead))
        with self._discarding_on_error():
            self._finish_reductions()
        self.free_spares()

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except BaseException:
            self._discard(self.units, also_unsynced=False)
            raise

    def refuse_while_finalizing(self, unit: "Unit", what: str) -> None:
        for lead, units in self.finalizing.items():
            if unit.options.root or unit in units:
                raise RuntimeError(
                    f"the gradients of {lead.name} are still being reduced; before {what}, "
                    "call wait() on the handle that finalize_backward gave"
                )

    # ---- Letting go

    def free_spares(self) -> None:
        for unit in self.units[:1] + self.units[-1:]:
            for bucket in unit.buckets:
                bucket.comm.spares.clear()

    def discard_failed_backward(self) -> None:
        """Outside backward, one that has not ended has failed. Returns when that is cleaned up."""
        if (failed := self._backward) is not None and not _compat.in_backward():
            self._discard_failed(failed)

    def _discard_failed(self, failed: "weakref.ref[_Backward]") -> None:
        """A device's autograd thread may get here while the user's does, or long after."""
        with self._cleaning:
            if self._backward is failed:
                self._discard(self.units, also_unsynced=False)

    def reset(self, units: list["Unit"]) -> None:
        with self._cleaning:
            self.forget_calls()
            self._discard(units, also_unsynced=True)

    def _discard(self, units: list["Unit"], also_unsynced: bool) -> None:
        try:
            self.unfinalized.difference_update(units)
            self.finalizing = {k: v for k, v in self.finalizing.items() if k not in units}
            self.visits.clear()
            if not self.finalizing:
                self.reductions.forget()
            self.prefetcher.end_pass(None)
            for unit in units:
                unit.discard_backward(also_unsynced)
            self.free_spares()
        finally:
            self._backward = None  # last, because other threads take the lock only while it is set


class _Backward:
    """The autograd engine holds the only reference to this, for as long as the backward runs."""

    def __init__(self, model: Model, spent: bool) -> None:
        self._model, self._spent = model, spent

    @_compat.hide_from_compiler
    def __call__(self) -> None:
        model, spent = self._model, self._spent
        del self  # or a traceback would keep it alive
        transforms.outside(model.end_backward, spent)
