"""Timing operations in turns, on the host and on a card."""

import collections
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.autograd import DeviceType

Operation = Callable[[], object]


def median_seconds(
    operations: Mapping[str, Operation],
    repeats: int,
    before: Operation = lambda: None,
    after: Operation = lambda: None,
    turns: int = 7,
) -> dict[str, float]:
    """Each operation's median over turns of `repeats` calls, which follow one to warm up.

    A turn's clock starts once `before` has returned, and stops once `after` has.
    """
    seconds: dict[str, list[float]] = {name: [] for name in operations}
    for _ in range(turns):
        for name, operation in operations.items():
            operation()
            before()
            start = time.perf_counter()
            for _ in range(repeats):
                operation()
            after()
            seconds[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(times) for name, times in seconds.items()}


def busiest_stream_seconds(operation: Operation, synchronize: Operation) -> float | None:
    """The time of all kernels and copies on the card's busiest stream, if the profiler sees any."""
    synchronize()
    with torch.profiler.profile(acc_events=True) as profile:
        operation()
        synchronize()
    microseconds: dict[int, float] = collections.defaultdict(float)
    for event in profile.events() or ():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            microseconds[event.device_resource_id] += event.time_range.elapsed_us()
    return max(microseconds.values()) / 1e6 if microseconds else None
