"""A training step's time, host time and memory, beside FSDP2's."""

import dataclasses
import gc
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fsdpc._check import memory
from fsdpc._check.contenders import CONTENDERS, Step
from fsdpc._check.model import Shape, Transformer, batches
from fsdpc._check.rank import Rank, environment
from fsdpc._check.results import Figure, WrongValue
from fsdpc._check.timing import busiest_stream_seconds, median_seconds

SHAPES = {"cuda": Shape("card", 1536, 8, 4096), "cpu": Shape("cpu", 128, 4, 128)}
DTYPES = {"cuda": torch.bfloat16, "cpu": torch.float32}
TURNS = {"cuda": 15, "cpu": 3}
HOST_TARGET = 1 / 3  # of FSDP2's host time, on a card

# With so few tokens a card keeps up with the host, so no launch waits for room in the queue.
_FEW_TOKENS = 16
_COMPARED_STEPS = 3
_TIMED_SECONDS = 8  # for one contender
_LOSS_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
_ORDER = ("baseline", "fsdp2", "fsdpc", "fsdpc-adamw")  # each is compared with the first two


@dataclass(frozen=True)
class Measure:
    losses: list[float]
    step_seconds: float
    host_seconds: float
    peak_bytes: int | None


def on_real_ranks(rank: Rank) -> None:
    _compare(rank, rank.join(), has_values=True)


def as_eight(rank: Rank) -> None:
    """Shards, copies and launches are those of eight ranks, but the values mean nothing."""
    rank.note("in init_process_group")
    dist.init_process_group("fake", rank=0, world_size=8)
    _compare(rank, rank.mesh_on(dist.group.WORLD), has_values=False)


def _compare(rank: Rank, mesh: DeviceMesh, has_values: bool) -> None:
    measures: dict[str, Measure] = {}

    def enter(name: str, contender: str, mesh: DeviceMesh) -> None:
        with rank.case(name) as figures:
            measures[name] = _measure(rank, lambda: _build(rank, contender, mesh))
            if name.startswith("fsdpc") and "fsdp2" in measures and has_values:
                _compare_losses(measures[name], measures["fsdp2"], DTYPES[rank.device.type])
            figures += describe(name, measures, rank.on_card)

    rank.note("in a first step of the plain model")  # whose one-time memory nobody is charged for
    _build(rank, "baseline", mesh)(_batches(rank, _FEW_TOKENS)[0])
    for name in _ORDER:
        enter(name, name, mesh)
    if rank.has_nccl and rank.world > 1:
        with environment({"FSDPC_GATHER": "packed"}):
            enter("fsdpc-adamw, packed", "fsdpc-adamw", rank.new_mesh())
    # Last, since a profiler slows every later launch. Real collectives would be the busiest.
    for name in _ORDER if rank.on_card and rank.world == 1 else ():
        with rank.case(f"{name}, profiled") as figures:
            gc.collect()  # the previous model
            figures.append(_profile(rank, _build(rank, name, mesh)))


def _build(rank: Rank, contender: str, mesh: DeviceMesh) -> Step:
    torch.manual_seed(0)
    with rank.device:
        model = Transformer(SHAPES[rank.device.type])
    return CONTENDERS[contender](model, DTYPES[rank.device.type], mesh)


def _batches(rank: Rank, tokens: int) -> list[Tensor]:
    shape = dataclasses.replace(SHAPES[rank.device.type], tokens=tokens)
    made = itertools.islice(batches(shape, rank.rank), _COMPARED_STEPS)
    return [batch.to(rank.device) for batch in made]


def _measure(rank: Rank, build: Callable[[], Step]) -> Measure:
    device, synchronize = rank.device, rank.module.synchronize
    full, (short, *_) = _batches(rank, SHAPES[device.type].tokens), _batches(rank, _FEW_TOKENS)
    idle = memory.held(device)
    step = build()
    has_peak = memory.reset_peak(device)
    losses = []
    for batch in full:
        start = time.perf_counter()
        losses.append(step(batch).item())
    turns = affordable_turns(rank, time.perf_counter() - start)
    whole = median_seconds({"": lambda: step(full[0])}, 2, synchronize, synchronize, turns)
    peak = memory.peak(device) - idle if has_peak else None
    host = median_seconds({"": lambda: step(short)}, 1, synchronize, turns=turns)
    return Measure(losses, whole[""], host[""], peak)


def affordable_turns(rank: Rank, step_seconds: float) -> int:
    """Collective. Each takes five steps, so slow links get fewer, and stay within the limit."""
    slowest = torch.tensor(step_seconds, device=rank.device)
    if rank.world > 1:
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return min(TURNS[rank.device.type], max(3, int(_TIMED_SECONDS / (5 * slowest.item()))))


def _profile(rank: Rank, step: Step) -> Figure:
    short = _batches(rank, _FEW_TOKENS)
    for batch in short:
        step(batch)
    seconds = busiest_stream_seconds(lambda: step(short[0]), rank.module.synchronize)
    if seconds is None:
        return Figure("compute stream", "not seen by torch's profiler")
    return Figure("compute stream", 1e3 * seconds, "ms")


def _compare_losses(ours: Measure, theirs: Measure, dtype: torch.dtype) -> None:
    for number, (got, want) in enumerate(zip(ours.losses, theirs.losses, strict=True), 1):
        if not abs(got - want) <= _LOSS_TOLERANCE[dtype] * want:
            raise WrongValue(f"the loss of step {number} is {got:.5f}, but {want:.5f} with FSDP2")


def describe(name: str, measures: dict[str, Measure], on_card: bool) -> list[Figure]:
    ours, theirs, baseline = measures[name], measures.get("fsdp2"), measures.get("baseline")
    figures = [Figure("step", 1e3 * ours.step_seconds, "ms")]
    if ours.peak_bytes is not None:
        figures.append(Figure("peak", ours.peak_bytes / 2**20, "MiB"))
    figures.append(Figure("host", 1e3 * ours.host_seconds, "ms"))
    if not name.startswith("fsdpc") or theirs is None:
        return figures
    share = ours.host_seconds / theirs.host_seconds
    figures.append(Figure("share of FSDP2's host time", 100 * share, "%"))
    if on_card:
        figures[-1].target, figures[-1].met = "a third or less", share <= HOST_TARGET
    if baseline and theirs.host_seconds > baseline.host_seconds:
        added, they_add = (each.host_seconds - baseline.host_seconds for each in (ours, theirs))
        figures.append(Figure("of what it adds to the baseline", 100 * added / they_add, "%"))
    return figures
