"""The command: its options, and the stages one after another under one deadline."""

import argparse
import dataclasses
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from time import monotonic

import torch.distributed as dist

from fsdpc._check.job import Job
from fsdpc._check.processes import run_stage
from fsdpc._check.results import Outcome, Result, verdict
from fsdpc._check.stages import STAGES, Stage, Who
from fsdpc._settings import transport_settings

_SETTINGS = ("FSDPC_", "NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "PYTORCH_")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compare fsdpc's values with a plain model's and its speed with FSDP2's, offline. It "
        "starts its own ranks, unless torchrun has. The exit status is 1 if a stage fails."
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object, and the text to stderr")
    add("--device", choices=("cuda", "cpu"), help="default: cuda if torch finds a GPU")
    add("--ranks", type=_ranks, help="how many to start (default: one for each GPU, at least 2)")
    add("--only", nargs="+", choices=STAGES, metavar="STAGE", help=f"of {', '.join(STAGES)}")
    add("--limit", type=_seconds, metavar="SECONDS", help="for each stage, in place of its own")
    add("--deadline", type=_seconds, default=480, metavar="SECONDS", help="for all (default: 480)")


def _ranks(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above one")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above zero")
    return float(text)


def run(options: argparse.Namespace) -> int:
    """Returns the exit status. Raises ValueError if the options do not fit the machine."""
    transport_settings()  # which refuses bad ones
    with tempfile.TemporaryDirectory(prefix="fsdpc-check-") as folder:
        try:
            return _Check(options, Path(folder)).run()
        except KeyboardInterrupt:
            print("FAILED: the check was interrupted", file=sys.stderr)
            return 130
        except dist.DistError as error:
            print(f"FAILED: a rank of the job has not answered: {error}", file=sys.stderr)
            return 1


class _Check:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._deadline = monotonic() + options.deadline
        self._job = Job(options.device, options.ranks)
        self._backend = "nccl" if self._job.device == "cuda" else "gloo"
        self._torch_communicates = True

    def run(self) -> int:
        job, results = self._job, []
        where = "GPUs that they share" if job.shares_cards else job.device
        self._say(f"Checking fsdpc with {job.world} ranks on {where}.")
        for stage in STAGES.values():
            if stage.name in (self._options.only or STAGES):
                results.append(self._excuse(stage) or self._run(stage))
                self._say(f"\n{results[-1]}")
        self._say(f"\n{verdict(results)}")
        passed = not any(result.has_failed for result in results)
        if self._options.json and job.is_first:
            report = {
                "passed": passed,
                "device": job.device,
                "ranks": job.world,
                "ranks_per_host": job.local_world,
                "shares_cards": job.shares_cards,
                "environment": {k: v for k, v in os.environ.items() if k.startswith(_SETTINGS)},
                "stages": [dataclasses.asdict(result) for result in results],
            }
            print(json.dumps(report, indent=2), flush=True)
        job.leave()
        return 0 if passed else 1

    def _say(self, text: str) -> None:
        if self._job.is_first:
            print(text, file=sys.stderr if self._options.json else sys.stdout, flush=True)

    def _excuse(self, stage: Stage) -> Result | None:
        """The result of a stage that is not to run. Every command finds the same."""
        job, is_timed = self._job, stage.name == "step-ranks"
        if stage.who is not Who.ALL:
            return None
        if job.world == 1:
            return Result(stage.name, stage.title, "skipped", notes=["It needs two ranks."])
        if is_timed and job.shares_cards:
            note = "Ranks that share a card prove values only."
            return Result(stage.name, stage.title, "skipped", notes=[note])
        if not self._torch_communicates and (is_timed or job.device == "cpu"):
            note = "It needs torch's own collectives."
            return Result(stage.name, stage.title, "not run", notes=[note])
        return None

    def _run(self, stage: Stage) -> Result:
        job, start = self._job, monotonic()
        left = min(job.exchange(f"{stage.name}/left", self._deadline - start))
        if left <= 0:
            note = "The deadline has passed; --deadline sets a later one."
            return Result(stage.name, stage.title, "not run", notes=[note])
        seconds = min(self._options.limit or stage.seconds, math.ceil(left))
        mine = run_stage(job, stage, self._backend, seconds, self._folder)
        parts = job.exchange(f"{stage.name}/outcomes", [*map(dataclasses.asdict, mine)], seconds)
        outcomes = [Outcome.parse(fields) for part in parts for fields in part]
        result = Result.of(stage.name, stage.title, monotonic() - start, outcomes)
        if stage.name == "collective" and result.has_failed:
            result.notes.append("fsdpc has no part in this: the fault is the machine's or torch's.")
            self._torch_communicates = False
            if self._backend == "nccl":
                self._backend = "gloo"
                result.notes.append("The next stages use Gloo and the c10d transport.")
        return result
