"""From raw measurements to checked figures, as Markdown and as JSON."""

import math
import os
import platform
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from benchmarks.ranks import BenchmarkError, Turn
from fsdpc._check.model import Shape
from fsdpc._table import table

# Ranks may be summed in another order, and in bf16 that moves some weights by a whole rounding.
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-3}


@dataclass
class Record:
    """All that one contender measured on one shape."""

    seconds: list[float] = field(default_factory=list)  # per timed step, of its slowest rank
    losses: list[list[float]] = field(default_factory=list)  # per step and rank, with warm-up
    peak_bytes: int | None = None  # of the largest rank

    def add(self, turns: list[Turn], *, timed: bool) -> None:
        if timed:
            self.seconds += map(max, zip(*(turn.seconds for turn in turns), strict=True))
        self.losses += map(list, zip(*(turn.losses for turn in turns), strict=True))
        peaks = [turn.peak_bytes for turn in turns if turn.peak_bytes is not None]
        self.peak_bytes = max(peaks, default=None)


def compare_losses(shape: Shape, records: dict[str, Record], dtype: str) -> float | None:
    """Return the largest relative gap between fsdpc's and FSDP2's losses, or None unless both ran.

    Raises BenchmarkError if they disagree at any step on any rank.
    """
    ours = [name for name in records if name.startswith("fsdpc")]
    if not ours or "fsdp2" not in records:
        return None
    return max(_largest_gap(shape, name, records, dtype) for name in ours)


def _largest_gap(shape: Shape, name: str, records: dict[str, Record], dtype: str) -> float:
    largest = 0.0
    steps = zip(records[name].losses, records["fsdp2"].losses, strict=True)
    for step, losses in enumerate(steps, 1):
        for rank, (got, want) in enumerate(zip(*losses, strict=True)):
            gap = abs(got - want) / want
            if math.isnan(gap) or gap > LOSS_TOLERANCE[dtype]:
                raise BenchmarkError(
                    f"{shape.name}: at step {step} on rank {rank} the loss is {got:.6f} with "
                    f"{name} but {want:.6f} with fsdp2, so no times are reported"
                )
            largest = max(largest, gap)
    return largest


def summarize(shape: Shape, records: dict[str, Record], dtype: str) -> dict[str, Any]:
    """Return one shape's figures. Those that need a contender which did not run are None."""
    medians = {name: statistics.median(record.seconds) for name, record in records.items()}
    baseline = medians.get("baseline")
    fsdp2_overhead = medians["fsdp2"] - baseline if baseline and "fsdp2" in medians else 0
    contenders = {}
    for name, median in medians.items():
        contenders[name] = {
            "median_seconds": median,
            "over_baseline": median / baseline if baseline else None,
            "overhead_share": (
                (median - baseline) / fsdp2_overhead if baseline and fsdp2_overhead > 0 else None
            ),
            **asdict(records[name]),
        }
    gap = compare_losses(shape, records, dtype)
    return {**asdict(shape), "largest_loss_gap": gap, "contenders": contenders}


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "vector_isa": torch.backends.cpu.get_cpu_capability(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "environment": {k: v for k, v in os.environ.items() if k.startswith("FSDPC_")},
    }


def table_row(shape: str, contender: str, figures: dict[str, Any]) -> list[str]:
    def cell(value: float | None, spec: str) -> str:
        return "-" if value is None else format(value, spec)

    times = 1e3 * torch.tensor(figures["seconds"])
    peak_bytes = figures["peak_bytes"]
    return [
        shape,
        contender,
        f"{1e3 * figures['median_seconds']:.1f}",
        f"{times.quantile(0.25):.1f} to {times.quantile(0.75):.1f}",
        cell(figures["over_baseline"], ".2f"),
        cell(figures["overhead_share"], ".0%"),
        cell(peak_bytes and peak_bytes / 2**20, ".0f"),
    ]


def markdown(run: dict[str, Any]) -> str:
    header = ["Shape", "Contender", "Step, ms", "Quartiles, ms", "Step / baseline", "Overhead"]
    rows = [[*header, "Peak MiB"]]
    for shape in run["shapes"]:
        rows += [table_row(shape["name"], *item) for item in shape["contenders"].items()]

    machine = run["machine"]
    settings = "".join(f" {name}={value}." for name, value in machine["environment"].items())
    gaps = [shape["largest_loss_gap"] for shape in run["shapes"]]
    return "\n".join(
        [
            f"{machine['cpu']} ({machine['vector_isa']}, bf16 "
            f"{'native' if run['native_bf16'] else 'not native'}), {machine['cores']} cores, "
            f"torch {machine['torch']}. World size {run['ranks']}, one thread per rank, "
            f"{run['dtype']} compute, fp32 masters and reduction.{settings}",
            "",
            table(rows, labels=2),
            "",
            "- All use torch's fused AdamW but fsdpc-adamw, which uses fsdpc.optim.AdamW. "
            "fsdpc-c10d communicates over Gloo, as fsdp2 and ddp do.",
            f"- Step: the slowest rank's time, median of {run['rounds'] * run['steps']} steps.",
            "- Overhead: (step - baseline) / (fsdp2's step - baseline).",
            "- Peak: the largest rank's highest resident memory in training, less what it held "
            "before the model was built. Shared pages count in full for each rank that uses them.",
            "- Losses were not checked: that takes both fsdpc and fsdp2."
            if None in gaps
            else f"- Losses of fsdpc and fsdp2 agree at every step (relative gap {max(gaps):.1g}).",
        ]
    )
