"""Compare ranks that skip a vision tower with ranks that feed it a dummy image.

    python -m benchmarks.uneven

FSDP2 needs every rank to call every unit. So a rank without images runs the tower on one blank
image, and adds zero times the result to its loss. fsdpc is timed with and without that.

The model is that of examples/train_vlm.py, made larger. The contenders take turns on the same CPU
ranks and the same batches. They use plain SGD, for which a zero gradient and a missing one are
alike, so their losses must agree.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from benchmarks.ranks import BenchmarkError, Turn
from benchmarks.report import Record, compare_losses, describe_machine
from benchmarks.step import positive
from examples.train_gpt import DTYPES, has_native_bf16
from examples.train_vlm import (
    BATCH,
    HEAD_WIDTH,
    LENGTH,
    SIZE,
    VLM,
    Batch,
    draw_batch,
    next_word_loss,
)
from fsdpc._check.model import Shape
from fsdpc._table import table

CONTENDERS = {  # whose fully_shard, and whether to feed a dummy image
    "fsdpc": ("fsdpc", False),
    "fsdpc-dummy": ("fsdpc", True),
    "fsdp2": ("torch.distributed.fsdp", True),
}
STEPS = 10  # per turn, so that each turn holds exactly its share of images
LEARNING_RATE = 0.01

Step = Callable[[Batch], float]  # returns the loss


class Objective(VLM):
    """The model with its loss, so that the dummy image runs inside the root's forward."""

    def __init__(self, shape: Shape, dummy: bool) -> None:
        super().__init__(shape.width, shape.layers)
        self.blank = torch.zeros(1, 3, SIZE, SIZE) if dummy else None

    def forward(self, words: Tensor, images: Tensor | None) -> Tensor:
        if images is not None or self.blank is None:
            return next_word_loss(super().forward(words, images), words)
        unused = self.projector(self.tower(self.blank))  # first, as on the ranks with images
        return next_word_loss(super().forward(words, None), words) + 0 * unused.sum()


def stepper(contender: str, shape: Shape, dtype: torch.dtype, mesh: DeviceMesh) -> Step:
    package, dummy = CONTENDERS[contender]
    fsdp = importlib.import_module(package)
    torch.manual_seed(0)
    model = Objective(shape, dummy)
    policy = fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for unit in model.units():
        fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, foreach=True)

    def step(batch: Batch) -> float:
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def take_turn(step: Step, batches: list[Batch]) -> list[Turn]:
    """Step through this rank's batches, and return each rank's measurements."""
    mine = Turn([], [], None)
    for batch in batches:
        dist.barrier()
        start = time.perf_counter()
        mine.losses.append(step(batch))
        mine.seconds.append(time.perf_counter() - start)
    turns = [mine] * dist.get_world_size()
    dist.all_gather_object(turns, mine)
    return turns


def measure(
    shape: Shape, percent: int, args: argparse.Namespace, mesh: DeviceMesh
) -> dict[str, Record]:
    steps = {name: stepper(name, shape, DTYPES[args.dtype], mesh) for name in CONTENDERS}
    records = {name: Record() for name in steps}
    names = list(steps)
    torch.manual_seed(1 + dist.get_rank())  # each rank has its images at steps of its own
    for number in range(1 + args.rounds):  # the first round warms up
        if dist.get_rank() == 0:
            print(f"{shape.name}: round {number} of {args.rounds}", file=sys.stderr)
        with_images = torch.randperm(STEPS) < percent * STEPS // 100
        batches = [draw_batch(each, "cpu") for each in with_images.tolist()]
        for name in names:
            records[name].add(take_turn(steps[name], batches), timed=number > 0)
        names.append(names.pop(0))
    return records


def step_seconds(record: Record) -> float:
    """The median over turns of the mean step. A median over steps would hide the rarer kind."""
    turns = (record.seconds[i : i + STEPS] for i in range(0, len(record.seconds), STEPS))
    return statistics.median(map(statistics.mean, turns))


def markdown(cases: dict[Shape, dict[str, Record]], args: argparse.Namespace) -> str:
    """Raises BenchmarkError if the contenders' losses disagree."""
    gap = max(compare_losses(shape, records, args.dtype) or 0 for shape, records in cases.items())
    rows = [["Batches", "Contender", "Step, ms", "Step / fsdp2"]]
    for shape, records in cases.items():
        seconds = {name: step_seconds(record) for name, record in records.items()}
        for name, each in seconds.items():
            rows.append([shape.name, name, f"{1e3 * each:.1f}", f"{each / seconds['fsdp2']:.2f}"])
    machine = describe_machine()
    settings = "".join(f" {name}={value}." for name, value in machine["environment"].items())
    return "\n".join(
        [
            f"{machine['cpu']} ({machine['vector_isa']}), {machine['cores']} cores, torch "
            f"{machine['torch']}. World size {args.ranks}, one thread per rank, {args.dtype} "
            f"compute, fp32 masters and reduction.{settings}",
            "",
            table(rows, labels=2),
            "",
            f"- The tower and the language model each have {args.layers} layers of {args.width}. "
            f"A rank's batch has {BATCH} sentences, with an image each or with none.",
            "- fsdpc skips the tower. fsdpc-dummy and fsdp2 run it on one blank image.",
            f"- Step: the slowest rank's time, as the mean of a turn of {STEPS} steps; median of "
            f"{args.rounds} turns.",
            f"- Losses of fsdpc and fsdp2 agree at every step (relative gap {gap:.1g}).",
        ]
    )


def serve(rank: int, store: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=args.ranks)
    mesh = init_device_mesh("cpu", (args.ranks,))
    cases = {}
    for percent in args.images:
        shape = Shape(f"{percent}% with images", args.width, args.layers, BATCH * LENGTH)
        cases[shape] = measure(shape, percent, args, mesh)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        try:
            print(markdown(cases, args))
        except BenchmarkError as error:
            sys.exit(f"error: {error}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.uneven",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--images",
        nargs="+",
        type=int,
        choices=range(0, 101, 100 // STEPS),
        default=[10, 50, 100],
        metavar="PERCENT",
        help="share of each rank's batches that have images, in tens (default: 10 50 100)",
    )
    add("--width", type=positive, default=256, help="of every block (default: %(default)s)")
    add("--layers", type=positive, default=4, help="blocks in each half (default: %(default)s)")
    add("--dtype", choices=DTYPES, help="compute dtype (default: bf16 if native, else fp32)")
    add("--ranks", type=positive, default=2, help="processes (default: %(default)s)")
    add("--rounds", type=positive, default=5, help="turns per contender (default: %(default)s)")
    args = parser.parse_args()
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    args.dtype = args.dtype or ("bf16" if has_native_bf16("cpu") else "fp32")
    return args


def main() -> None:
    args = parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(serve, (f"{folder}/store", args), args.ranks)
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
