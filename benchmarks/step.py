"""Compare the training step of fsdpc, FSDP2, DDP and a baseline that does not communicate.

    python -m benchmarks.step

Each contender gets its own CPU ranks. They take turns, a few steps at a time, so that a change
in the machine's speed reaches all of them alike.
"""

import argparse
import importlib.util
import json
import re
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.plot import plot
from benchmarks.ranks import BenchmarkError, Job, Ranks
from benchmarks.report import Record, describe_machine, markdown, summarize
from examples.train_gpt import DTYPES, has_native_bf16
from fsdpc._check.model import HEAD_WIDTH, Shape

SHAPES = {
    shape.name: shape
    for shape in (
        Shape("wide", width=1024, layers=6, tokens=64),  # the cost is bytes moved
        Shape("deep", width=128, layers=48, tokens=32),  # the cost is calls per unit
        Shape("long", width=512, layers=4, tokens=1024),  # the cost is the model's own compute
    )
}
USUAL = [name for name in CONTENDERS if name != "fsdpc-c10d"]  # together they take 16 GB on wide
WARM_UP_STEPS = 3  # the first makes the optimizer's state, and DDP rebuilds buckets in the second


def measure(shape: Shape, args: argparse.Namespace) -> dict[str, Record]:
    records = {name: Record() for name in args.contenders}
    names = list(records)
    with ExitStack() as stack:
        ranks = {}
        for name in names:
            print(f"{shape.name}: warming up {name}", file=sys.stderr)
            job = Job(name, shape, DTYPES[args.dtype], args.ranks)
            ranks[name] = stack.enter_context(closing(Ranks(job, args.timeout)))
            records[name].add(ranks[name].run(WARM_UP_STEPS), timed=False)
        for number in range(1, args.rounds + 1):
            print(f"{shape.name}: round {number} of {args.rounds}", file=sys.stderr)
            for name in names:
                records[name].add(ranks[name].run(args.steps), timed=True)
            names.append(names.pop(0))
    return records


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    if not re.fullmatch(r"\d+x\d+x\d+", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not {', '.join(SHAPES)} or WIDTHxLAYERSxTOKENS, such as 256x4x128"
        )
    shape = Shape(text, *map(positive, text.split("x")))
    if shape.width % HEAD_WIDTH:
        raise argparse.ArgumentTypeError(f"the width of {text} is not a multiple of {HEAD_WIDTH}")
    return shape


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.step",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        type=parse_shape,
        default=list(SHAPES.values()),
        metavar="SHAPE",
        help=f"{', '.join(SHAPES)} (default: all three) or WIDTHxLAYERSxTOKENS",
    )
    add(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=USUAL,
        help="default: all but fsdpc-c10d",
    )
    add("--dtype", choices=DTYPES, help="compute dtype (default: bf16 if native, else fp32)")
    add("--ranks", type=positive, default=2, help="processes per contender (default: %(default)s)")
    add("--rounds", type=positive, default=8, help="turns per contender (default: %(default)s)")
    add("--steps", type=positive, default=2, help="steps per turn (default: %(default)s)")
    add("--timeout", type=positive, default=300, help="seconds per turn (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the figures and every step's time")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .svg or .png")
    args = parser.parse_args()
    for option, path in ("--json", args.json), ("--plot", args.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{option}: {path} is not a file in an existing directory")
    if args.plot and args.plot.suffix not in (".svg", ".png"):
        parser.error(f"--plot: {args.plot} must end in .svg or .png")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    return args


def main() -> None:
    args = parse_args()
    native_bf16 = has_native_bf16("cpu")
    args.dtype = args.dtype or ("bf16" if native_bf16 else "fp32")
    try:
        shapes = [summarize(shape, measure(shape, args), args.dtype) for shape in args.shapes]
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    run = {
        "machine": describe_machine(),
        "native_bf16": native_bf16,
        **{name: getattr(args, name) for name in ("dtype", "ranks", "rounds", "steps")},
        "shapes": shapes,
    }
    print(markdown(run))
    if args.json:
        args.json.write_text(json.dumps(run, indent=2) + "\n")
    if args.plot:
        plot(run, args.plot)


if __name__ == "__main__":
    main()
