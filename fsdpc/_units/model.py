"""The units under one root: what happens once in a forward, and once in a backward."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch

from fsdpc import _C, _compat
from fsdpc._compat import transforms
from fsdpc._units.meeting import meet
from fsdpc._units.roots import place_of, roots_beside
from fsdpc._units.strays import average_strays, expect_strays
from fsdpc._units.tree import arrange
from fsdpc._units.unit import Unit

Units = tuple[Unit, ...]

linked_units: weakref.WeakSet[Unit] = weakref.WeakSet()
# Those that may be in a backward, or hold gradients that have not reached the shards.
unsettled: "weakref.WeakSet[Model]" = weakref.WeakSet()
_backwards: "weakref.WeakValueDictionary[int, _Backward]" = weakref.WeakValueDictionary()  # by task


def model_of(unit: Unit) -> "Model":
    return cast(Model, unit.model)


def units_of(models: "Iterable[Model]") -> Units:
    return tuple(itertools.chain.from_iterable(model.units for model in models))


def link(root: Unit, at_use: bool = False) -> None:
    """Make `root` lead the units below it."""
    units = arrange(root, at_use)
    before = getattr(root, "model", None)
    model = before if before is not None and before.units == units else Model(units)
    if before is not None:
        model.is_last_backward = before.is_last_backward
        model.optimizer_event = before.optimizer_event
    model.is_linked = at_use
    for unit in units[1:]:
        roots_beside(unit).discard(unit)
    number = roots_beside(root).number_of(units, at_use)
    model.enlist()
    for unit in units:
        unit.configure(root=unit is root)
        for bucket in unit.buckets:
            bucket.set_name(unit.name, number, len(units))


class Model(_C.Model):
    units: Units

    def __init__(self, units: Units) -> None:
        self.count_open_reductions()
        self.is_linked = False
        self.is_last_backward = True
        self.may_differ = True  # a bucket has doubts
        # Below a root that is never called, as pipeline stages may be, each lead finalizes alone.
        self._leads: set[Unit] = set()  # of the forwards since each one's last finalization
        self.unfinalized: set[Unit] = set()  # manual ones, of which a backward has ended since
        self.finalizing: dict[Unit, Units] = {}  # with their units, until the wait
        self.optimizer_event: Any = None
        self.has_run = False  # a forward has begun at the root
        self.stream: Any = None  # on which the last forward began
        self._guests: set[Model] = set()  # that have served reductions while this one waited
        self._cleaning = threading.RLock()
        self._streams = torch.get_device_module(units[0].data.device)
        linked_units.update(units)

    def count_open_reductions(self) -> None:
        self.open_reductions = max(unit.options.open_reductions for unit in self.units)

    # ---- Forward

    def prepare(self, unit: Unit, purpose: int) -> None:
        self.discard_failed_backward()
        if unit.is_root and not self.is_linked and not _compat.in_backward():
            link(unit, at_use=True)  # takes in the units and the ties that were added since
        if purpose == _C.GATHER_FOR_FORWARD:
            model_of(unit)._begin_forward(unit)
        else:
            for bucket in unit.buckets:
                bucket.connect()

    def _begin_forward(self, lead: Unit) -> None:
        if self.finalizing:
            self.refuse_while_finalizing(lead, "a forward")
        self._leads.add(lead)
        self.has_run |= lead.is_root
        self.stream = self._streams.current_stream()
        self._await_optimizer()
        self.meet()

    def _await_optimizer(self) -> None:
        if self.optimizer_event is not None:
            self.optimizer_event.wait()
            self.optimizer_event = None

    def meet(self) -> None:
        if self.may_differ:
            self.may_differ = not meet(self.units, self.all_units)

    def conclude(self) -> None:
        expect_strays(self.units[0])
        self.free_spares()

    # ---- Serving other ranks

    def all_units(self) -> Units:
        roots_beside(self.units[0]).settle()
        return tuple(linked_units)

    def volunteer(self, asker: "Model", reduces: bool) -> None:
        root = self.units[0]
        if not self.is_linked and self is not asker and self.lead is self.backward is None:
            link(root, at_use=True)
        model = model_of(root)
        model._await_optimizer()
        if reduces and model is not asker:
            asker._guests.add(model)

    # ---- Backward

    def join_backward(self) -> None:
        if (running := self.backward) is not None and running() is None:
            self._discard_failed(running)
        if self.backward is None:
            if _compat.in_compiled_backward():
                raise NotImplementedError(
                    "compiled autograd never tells fsdpc that a backward has ended, so gradients "
                    "would be lost; switch it off, and compile the model or its blocks instead"
                )
            backward = _Backward.running()
            backward.models.append(self)
            self.is_selective = _compat.backward_is_selective()
            # A failed backward drops its callback. Cleaning up there and then means that on the
            # CPU the user's `except` block already finds the shards in the model.
            self.backward = weakref.ref(backward, self._discard_failed)
            unsettled.add(self)

    def close_backward(self) -> None:
        if manual := [unit for unit in (self.units[0], *self._leads) if unit.options.manual]:
            self.unfinalized.update(manual)
        elif self.is_last_backward:
            self.free_spares()
        self.backward = None
        self.note_unsettled()

    def note_unsettled(self) -> None:
        if self.has_unsynced or self.finalizing or self.backward is not None:
            unsettled.add(self)
        else:
            unsettled.discard(self)

    def units_to_sync_beside(self, other: "Model") -> list[Unit]:
        """Those whose unsynced gradients the other's backward takes along, without reaching them.

        Ranks that have never reached them must serve that, so it cannot wait for the optimizer.
        """
        root = self.units[0]
        is_idle = self.backward is None and not (self.finalizing or root.options.manual)
        if not is_idle or root.buckets[0].comm is not other.units[0].buckets[0].comm:
            return []
        return [u for u in reversed(self.units) if u.options.sync and u.options.all_reduce]

    def sync(self, wanted: set[Unit]) -> None:
        """Collective. Reduce what backwards without sync have left in these units."""
        if not self.has_unsynced:
            return
        units = [unit for unit in reversed(self.units) if unit in wanted or unit.is_root]
        before = [(unit.options.sync, unit.options.all_reduce) for unit in units]
        try:
            with self._discarding_on_error():
                for unit in units:
                    unit.configure(sync=True, all_reduce=True)
                    if unit in wanted:
                        unit.start_sync()
                self.await_shards(tuple(filter(wanted.__contains__, units[::-1])))
                finish({self})
        finally:
            for unit, (sync, all_reduce) in zip(units, before, strict=True):
                unit.configure(sync=sync, all_reduce=all_reduce)

    # ---- Finalizing by hand

    def start_finalization(self, lead: Unit, units: Units) -> None:
        """Do what the present settings ask of a backward's end, short of the wait."""
        self.refuse_while_finalizing(lead, "finalize_backward")
        with self._discarding_on_error():
            self.start_last_reductions(units, True)
            for unit in units:
                if unit.reshard_after_backward:
                    unit.reshard()
            self.await_shards(units)
        self._leads.discard(lead)
        self.finalizing[lead] = units
        unsettled.add(self)

    def finish_finalization(self, lead: Unit) -> None:
        self.unfinalized.difference_update(self.finalizing.pop(lead))
        with self._discarding_on_error():
            finish({self})
        self.free_spares()

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except BaseException:
            self._discard(self.units, also_unsynced=False)
            raise

    def refuse_while_finalizing(self, unit: Unit, what: str) -> None:
        for lead, units in self.finalizing.items():
            if unit.is_root or unit in units:
                raise RuntimeError(
                    f"the gradients of {lead.name} are still being reduced; before {what}, "
                    "call wait() on the handle that finalize_backward gave"
                )

    # ---- Letting go

    def free_spares(self) -> None:
        for unit in self.units[:1] + self.units[-1:]:
            for bucket in unit.buckets:
                bucket.spares.clear()

    def discard_failed_backward(self) -> None:
        if (failed := self.backward) is not None and not _compat.in_backward():
            self._discard_failed(failed)

    def _discard_failed(self, failed: "weakref.ref[_Backward]") -> None:
        """A device's autograd thread may get here while the user's does, or long after."""
        with self._cleaning:
            if self.backward is failed:
                self._discard(self.units, also_unsynced=False)

    def reset(self, units: Units) -> None:
        with self._cleaning:
            self.forget_calls()
            self._discard(units, also_unsynced=True)

    def _discard(self, units: Units, also_unsynced: bool) -> None:
        try:
            self.unfinalized.difference_update(units)
            self.finalizing = {k: v for k, v in self.finalizing.items() if k not in units}
            self.abandon(units, also_unsynced, bool(self.finalizing))
            self.free_spares()
            while self._guests:
                (guest := self._guests.pop())._discard(guest.units, also_unsynced=False)
        finally:
            self.backward = None  # last, because other threads take the lock only while it is set


def finish(models: set[Model]) -> None:
    """Collective, after the shards' fence. Ends these models' reductions, and those they served."""

    def with_guests() -> list[Model]:
        found = models.union(*(model._guests for model in models))
        return sorted(found, key=lambda model: place_of(model.units[0]))

    ordered = with_guests()
    ordered[0].await_replicas(units_of(ordered))
    models = set(ordered)
    for model in with_guests():
        model.finish_reductions()
        model.has_unsynced |= average_strays(model.units[0])
        model.note_unsettled()
    for model in models:
        model._guests.clear()


class _Backward:
    """The autograd engine holds the only reference to this, for as long as the backward runs.

    Ranks may reach different models in it, so all of them end at one fence.
    """

    def __init__(self, task: int) -> None:
        self._task, self._spent = task, not _compat.backward_keeps_graph()
        self.models: list[Model] = []

    @classmethod
    def running(cls) -> "_Backward":
        task = _compat.current_backward()
        if (backward := _backwards.get(task)) is None:
            backward = _backwards[task] = cls(task)
            _compat.call_at_end_of_backward(backward)
        return backward

    @_compat.hide_from_compiler
    def __call__(self) -> None:
        models, spent = self.models, self._spent
        del _backwards[self._task], self  # or a traceback would keep it alive
        transforms.outside(end_backward, models, spent)


def end_backward(models: list[Model], spent: bool) -> None:
    first, units = models[0], units_of(models)
    for model in models:
        model.start_last_reductions(model.units, spent)
    syncs = any(model.units[0].options.sync and not model.is_selective for model in models)
    others = [model for model in list(unsettled) if model.has_unsynced] if syncs else []
    for other in sorted(others, key=lambda model: place_of(model.units[0])):
        if late := other.units_to_sync_beside(first):
            first._guests.add(other)
            units += tuple(late)
            for unit in late:
                unit.start_sync()
    first.await_shards(units)
    finish(set(models))
    for model in models:
        model.close_backward()
