"""A contender's own processes, which sleep on a pipe until they are told to run some steps."""

import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.contenders import CONTENDERS
from fsdpc._check import memory
from fsdpc._check.model import Shape, Transformer, batches


class BenchmarkError(Exception):
    """The run cannot give figures that are worth reporting."""


@dataclass(frozen=True)
class Job:
    contender: str
    shape: Shape
    dtype: torch.dtype
    ranks: int


@dataclass(frozen=True)
class Turn:
    """What one rank measured over a few steps."""

    seconds: list[float]
    losses: list[float]
    peak_bytes: int | None  # since the first step; None where the kernel does not tell


def serve(job: Job, rank: int, store: str, driver: Connection) -> None:
    """Be one rank: answer each number of steps with a Turn, until the driver hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the driver ends the ranks
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=job.ranks)
    mesh = init_device_mesh("cpu", (job.ranks,))
    idle_bytes = memory.held(cpu)
    torch.manual_seed(0)
    step = CONTENDERS[job.contender](Transformer(job.shape), job.dtype, mesh)
    data = batches(job.shape, rank)
    has_peak = memory.reset_peak(cpu)  # to forget the whole fp32 model that set-up began with

    with suppress(EOFError, BrokenPipeError):
        while True:
            seconds, losses = [], []
            for _ in range(driver.recv()):
                batch = next(data)
                # The baseline's ranks, too, must compete for memory bandwidth.
                dist.all_reduce(torch.zeros(1))
                start = time.perf_counter()
                losses.append(step(batch).item())
                seconds.append(time.perf_counter() - start)
            driver.send(Turn(seconds, losses, memory.peak(cpu) - idle_bytes if has_peak else None))


class Ranks:
    """The driver's handle on the processes of one job."""

    def __init__(self, job: Job, timeout: float) -> None:
        self.label = f"{job.contender} on {job.shape.name}"
        self.timeout = timeout
        self.folder = tempfile.TemporaryDirectory()
        self.pipes: list[Connection] = []
        self.processes: list[BaseProcess] = []

        # Ranks are forked from a server that has done the slow imports and nothing else.
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "torch.distributed.fsdp", "torch._dynamo"])
        for rank in range(job.ranks):
            ours, theirs = context.Pipe()
            store = f"{self.folder.name}/store"
            process = context.Process(target=serve, args=(job, rank, store, theirs), daemon=True)
            process.start()
            theirs.close()  # or the pipe would outlive a dead rank
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, steps: int) -> list[Turn]:
        """Run `steps` steps on all ranks, and return each rank's measurements."""
        for pipe in self.pipes:
            with suppress(ConnectionError):  # a dead rank is reported below
                pipe.send(steps)
        turns: dict[int, Turn] = {}
        while waiting := [pipe for rank, pipe in enumerate(self.pipes) if rank not in turns]:
            ready = wait(waiting, self.timeout)
            if not ready:
                raise BenchmarkError(
                    f"{self.label}: no answer in {self.timeout:g} s; if it is only slow, "
                    "raise --timeout"
                )
            for rank, pipe in enumerate(self.pipes):
                if pipe in ready:
                    turns[rank] = self._receive(rank)
        return [turns[rank] for rank in sorted(turns)]

    def _receive(self, rank: int) -> Turn:
        try:
            turn: Turn = self.pipes[rank].recv()
        except (EOFError, ConnectionError):
            process = self.processes[rank]
            process.join(self.timeout)
            code = process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise BenchmarkError(f"{self.label}: rank {rank} {how}") from None
        return turn

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.folder.cleanup()
