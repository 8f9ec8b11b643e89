"""`report`: what each unit's communication has cost this rank."""

import collections
import weakref
from dataclasses import dataclass

import torch
from torch import nn

from fsdpc import _C, _table
from fsdpc._units.tree import sharded_units
from fsdpc._units.unit import Unit


@dataclass(frozen=True)
class UnitReport:
    name: str
    gathers: int
    reductions: int
    gathered_bytes: int  # of other ranks' shards, which this rank has received
    reduced_bytes: int  # of this rank's gradients, which other ranks have received
    working_seconds: float  # casting, copying, summing and launching
    waiting_seconds: float  # for other ranks, or for the network
    gradient_dtypes: dict[str, tuple[torch.dtype, ...]]  # by trainable parameter; () if it got none


@dataclass(frozen=True)
class Report:
    """Times are the host's. On a GPU they do not include the device's work; a profile has that."""

    units: tuple[UnitReport, ...]
    waiting_by_rank: dict[int, float]  # seconds, of the ranks that this one shards with
    slowest_rank: int | None  # the one that has waited least, if they are known

    def __str__(self) -> str:
        rows = [["Unit", "Gradients", "Gathers", "Reductions", "In", "Out", "Working", "Waiting"]]
        notes = []
        for unit in self.units:
            arrived = unit.gradient_dtypes
            rows.append(
                [
                    unit.name,
                    _table.dtypes(dtype for dtypes in arrived.values() for dtype in dtypes),
                    *map(str, (unit.gathers, unit.reductions)),
                    *map(_table.size, (unit.gathered_bytes, unit.reduced_bytes)),
                    *(f"{1e3 * s:.1f} ms" for s in (unit.working_seconds, unit.waiting_seconds)),
                ]
            )
            for usual, _ in collections.Counter(arrived.values()).most_common(1):
                notes += [
                    f"{name}: " + (f"gradient in {_table.dtypes(own)}" if own else "no gradient")
                    for name, own in arrived.items()
                    if own != usual
                ]
        if self.slowest_rank is not None:
            waits = self.waiting_by_rank.values()
            notes.append(
                f"Rank {self.slowest_rank} is the slowest: it has waited {1e3 * min(waits):.1f} "
                f"ms, and the fastest {1e3 * max(waits):.1f} ms."
            )
        return "\n".join([_table.table(rows, labels=2), *[""][: len(notes)], *notes])


# A unit's totals: its counters by position, and the ranks' waits.
_Totals = tuple[list[float], dict[int, float]]
_at_reset: weakref.WeakKeyDictionary[Unit, _Totals] = weakref.WeakKeyDictionary()


def report(model: nn.Module, *, reset: bool = False) -> Report:
    """Tell what a sharded model's gathers and reductions have cost this rank so far.

    It does not communicate, so one rank may call it. With `reset`, the next report starts from
    now. Print the result, or read its fields; `dataclasses.asdict` turns it into dictionaries.

    Example::

        fsdpc.report(model, reset=True)  # leave the first steps out
        train(model, steps=100)
        print(fsdpc.report(model))
    """
    rows = []
    waits: dict[int, float] = collections.defaultdict(float)
    for unit in sharded_units(model, "report"):
        counts, by_rank = totals = _totals(unit)
        counted, waited = _at_reset.get(unit, ([0] * len(counts), {}))
        *events, working, waiting = (max(a - b, 0) for a, b in zip(counts, counted, strict=True))
        gathers, reductions, received, sent = map(int, events)
        arrivals = _arrivals(unit)
        rows.append(
            UnitReport(unit.name, gathers, reductions, received, sent, working, waiting, arrivals)
        )
        for rank, seconds in by_rank.items() if reductions else ():
            waits[rank] += max(seconds - waited.get(rank, 0), 0)
        if reset:
            _at_reset[unit] = totals
            for bucket in unit.buckets:
                bucket.reducer.forget_arrivals()
    slowest = min(waits, key=waits.__getitem__) if len(waits) > 1 else None
    return Report(tuple(rows), dict(waits), slowest)


def _totals(unit: Unit) -> _Totals:
    cores: set[_C.Bucket] = {
        core for bucket in unit.buckets for core in (bucket.core, bucket.reducer)
    }
    counts = [sum(c) for c in zip(*(stage for c in cores for stage in c.counters), strict=True)]
    waits: dict[int, float] = collections.defaultdict(float)
    for bucket in unit.buckets:
        if bucket.data.shard_group is unit.data.shard_group:
            for rank, seconds in zip(bucket.comm.peers.names, bucket.reducer.waits, strict=False):
                waits[rank] += seconds
    return counts, waits


def _arrivals(unit: Unit) -> dict[str, tuple[torch.dtype, ...]]:
    return {
        name: tuple(getattr(torch, dtype) for dtype in arrived)
        for bucket in unit.buckets
        for name, trainable, (_, _, arrived) in zip(
            bucket.shards.names, bucket.shards.trainable, bucket.reducer.params, strict=True
        )
        if trainable or arrived
    }
