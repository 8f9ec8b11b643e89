"""A stage's processes: start them, hold them to the limit, and leave none behind."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from time import monotonic, sleep

from fsdpc._check.job import Job
from fsdpc._check.results import Case, Outcome
from fsdpc._check.stages import Assignment, Stage, Who

WORKER = [sys.executable, "-m", "fsdpc._check.worker"]
EXITING = "at exit"  # the last entry of a whole journal

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # from SIGTERM, at which a worker prints its stacks, to SIGKILL
_KEPT_CHARACTERS = 20_000


def run_stage(job: Job, stage: Stage, backend: str, seconds: float, folder: Path) -> list[Outcome]:
    """Runs this command's part. The ranks of a group stop as soon as one of them has died."""
    end = monotonic() + seconds
    with contextlib.ExitStack() as cleanup:
        processes: list[_Process] = []
        cleanup.callback(_stop, processes)
        for rank in job.ranks_for(stage.who):
            assignment = _assign(job, stage, backend, seconds, folder, rank)
            processes.append(_Process(rank, assignment))
        while monotonic() < end and not job.is_called_off(stage.name):
            ended = [process for process in processes if process.popen.poll() is not None]
            if stage.who is Who.ALL and any(process.death() for process in ended):
                job.call_off(stage.name)
            if len(ended) == len(processes):
                break
            sleep(_POLL_SECONDS)
        lateness = f"was still running after {seconds:.0f} s" if monotonic() >= end else None
        fates = [lateness if each.popen.poll() is None else each.death() for each in processes]
    return [process.outcome(fate) for process, fate in zip(processes, fates, strict=True)]


def _assign(
    job: Job, stage: Stage, backend: str, seconds: float, folder: Path, rank: int
) -> Assignment:
    together = stage.who is Who.ALL
    return Assignment(
        stage=stage.name,
        device=job.device,
        backend=backend,
        rank=rank if together else 0,
        world=job.world if together else 1,
        local_rank=job.local_ranks[rank],
        local_world=job.local_world if together else 1,
        store=job.address or str(folder / f"{stage.name}.store"),
        key=f"{job.key}/{stage.name}/{'all' if together else rank}",
        # Shorter than the limit, since a rank that times out by itself can say on what.
        timeout=seconds * 2 / 3,
        journal=str(folder / f"{stage.name}-{rank}.jsonl"),
        parent=os.getpid(),
    )


class _Process:
    def __init__(self, rank: int, assignment: Assignment) -> None:
        self._rank = rank
        self._journal = Path(assignment.journal)
        self._journal.touch()
        self._output = self._journal.with_suffix(".log")
        with self._output.open("wb") as output:
            self.popen = subprocess.Popen(
                [*WORKER, json.dumps(dataclasses.asdict(assignment))],
                env={"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def _read_journal(self) -> tuple[str, list[Case]]:
        """Where the process last was, and its cases."""
        *lines, _ = self._journal.read_text().split("\n")  # the last may be cut short
        entries = ["at its start", *map(json.loads, lines)]
        *_, place = (entry for entry in entries if isinstance(entry, str))
        return place, [Case.parse(entry) for entry in entries if isinstance(entry, dict)]

    def death(self) -> str | None:
        """How the process has ended, unless it did all its work and exited normally."""
        code = self.popen.returncode
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}" if code or self._read_journal()[0] != EXITING else None

    def outcome(self, fate: str | None) -> Outcome:
        place, cases = self._read_journal()
        output = ""
        if fate or any(case.error for case in cases):
            output = self._output.read_text(errors="replace")[-_KEPT_CHARACTERS:]
        return Outcome(self._rank, cases, fate and f"{fate}, {place}", output)


def _stop(processes: list[_Process]) -> None:
    for number in signal.SIGTERM, signal.SIGKILL:
        for process in processes:
            process.popen.send_signal(number)
        end = monotonic() + _GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(max(end - monotonic(), 0))
