"""Communication that runs beside compute: gathers started early, and reductions finished late."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fsdpc import _C
from fsdpc._params.bucket import Bucket

if TYPE_CHECKING:
    from fsdpc._units.unit import Unit


class Prefetcher:
    """Starts the gather of the unit that came next in the last pass of the same kind."""

    def __init__(self, units: Sequence["Unit"]) -> None:
        self._units = units
        self._numbers = {unit: number for number, unit in enumerate(units)}
        # A pass is known by its direction and its first unit. With a loss in chunks, the head's
        # backwards then do not displace the model's.
        self._orders: dict[tuple[bool, Unit], _C.Order] = collections.defaultdict(_C.Order)
        self._backward_lead: Unit | None = None
        self._forward_gathers = False
        self._started: list[Unit] = []
        self._guess: Unit | None = None
        self.has_work = True  # otherwise, units need not report to it

    def review(self) -> None:
        """Find out whether any unit's transport can run a gather beside compute."""
        self.has_work = any(
            bucket.core.overlapping or not bucket.is_connected
            for unit in self._units
            for bucket in unit.buckets
        )

    def arrive(self, unit: "Unit") -> None:
        """Comes before the unit's own gather, so that a wrong guess has given its memory back."""
        if self._guess is not None and self._guess is not unit:
            if not any(bucket.core.overlapping for bucket in unit.buckets):
                return  # a forward's order leaves such units out
            self._guess.cancel_prefetch()
        self._guess = None

    def look_ahead(self, unit: "Unit", lead: "Unit | None") -> None:
        forward = lead is not None
        purpose = _C.GATHER_FOR_FORWARD if forward else _C.GATHER_FOR_BACKWARD
        if lead is None:
            lead = self._backward_lead = self._backward_lead or unit
        number = None
        # A unit that is kept gathered may run on some ranks only, so it must not sway the guesses.
        if not forward or any(bucket.core.gathering for bucket in unit.buckets):
            number = self._orders[forward, lead].visit(self._numbers[unit])
            self._forward_gathers |= forward
        targets = unit.forward_prefetch if forward else unit.backward_prefetch
        if not targets and number is not None:
            guess = self._units[number]
            # A frozen unit may be a moving average, which forward updates before it calls it.
            average = unit.is_trainable() and not guess.is_trainable()
            waits = average or guess.options.in_current_stream
            if not forward or (not waits and guess.buckets[0].comm.guesses_in_forward):
                targets, self._guess = [guess], guess
        for target in targets:
            if target.prefetch(purpose, unit.name):
                self._started.append(target)

    def end_pass(self, lead: "Unit | None") -> None:
        """The shards may change after this, so no gather may stay open."""
        if lead is not None:
            if self._forward_gathers:
                self._orders[True, lead].end_pass()
            self._forward_gathers = False
        elif self._backward_lead is not None:
            self._orders[False, self._backward_lead].end_pass()
            self._backward_lead = None
        self.cancel()

    def cancel(self) -> None:
        self._guess = None
        while self._started:
            self._started.pop().cancel_prefetch()


class Reductions:
    """The open reductions of a model, each of which holds a buffer."""

    def __init__(self) -> None:
        self.limit = 1  # how many units may be in their first stage
        self._first: collections.deque[list[Bucket]] = collections.deque()
        self._second: list[Bucket] = []  # over the replicas; they may last until backward ends
        self._early: list[Bucket] = []  # reduced while backward had yet to pass another use

    def start(self, buckets: Sequence[Bucket]) -> None:
        while len(self._first) >= self.limit:
            self._retire()
        flying = []
        for bucket in buckets:
            while bucket.reducer.reducing:  # from an earlier use in this backward
                bucket.continue_reduction()
            bucket.start_reduction()
            if bucket.open_uses > 0:
                self._early.append(bucket)
            if self._run_until_in_flight(bucket):
                flying.append(bucket)
        if flying:
            self._first.append(flying)

    def _run_until_in_flight(self, bucket: Bucket) -> bool:
        reducer = bucket.reducer
        while reducer.reducing and not reducer.in_flight:
            bucket.continue_reduction()
        return reducer.reducing

    def _retire(self) -> None:
        for bucket in self._first.popleft():
            if bucket.reducer.reducing and (
                bucket.reducer.before_replicas or not bucket.is_replicated
            ):
                bucket.continue_reduction()
            if self._run_until_in_flight(bucket):
                self._second.append(bucket)

    def finish(self) -> None:
        while self._first:
            self._retire()
        second, self._second = self._second, []
        for bucket in second:
            while bucket.reducer.reducing:
                bucket.continue_reduction()
        while self._early:
            self._early.pop(0).run_hooks()

    def forget(self) -> None:
        self._early.clear()
        self._first.clear()
        self._second.clear()
