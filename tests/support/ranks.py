"""Run a function on several real processes that share a Gloo process group.

Ranks are forked, so torch is imported once for the whole suite and closures need no pickling.
"""

import contextlib
import ctypes
import datetime
import faulthandler
import functools
import gc
import inspect
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import backends
import pytest
import torch
import torch._dynamo  # optimizers import it on first use, which would cost every rank a second
import torch.distributed as dist
import torch.distributed.fsdp
from torch.utils._pytree import tree_map_only

PR_SET_PDEATHSIG = 1
# What torch says on a card about its own set-up and speed.
CUDA_REMARKS = r"Attempting to run cu\w+, but|RNN module weights|barrier\(\): using the device"


class RankError(Exception):
    """A rank crashed or hung. Also carries a rank's traceback, as the cause of its exception."""


def run_ranks(fn, world, *args, timeout=60, pg_timeout=None, may_die=(), backend=None):
    """Call `fn(rank, world, *args)` on `world` processes and return the results in rank order.

    The first exception is raised again here. A crash, or `timeout` seconds without every result,
    raises RankError. Warnings in a rank are errors, unless it expects them with `pytest.warns`.

    `pg_timeout` is the process group's timeout in seconds; by default it never fires first. Ranks
    in `may_die` may end without a result, and then give None. The others stay alive until the last
    one has finished, so returning early never looks like a dead peer.

    `backend` is a name from backends.py; by default it is the running test's.
    """
    __tracebackhide__ = True
    backend = backends.BACKENDS[backend] if backend else backends.current
    backend.prepare()
    pg_timeout = datetime.timedelta(seconds=pg_timeout or 2 * timeout)
    with tempfile.TemporaryDirectory(prefix="fsdpc-") as tmp, contextlib.ExitStack() as cleanup:

        def main(rank):
            store = dist.FileStore(f"{tmp}/store", world)
            with backend.rank(rank, world, tmp) as group_backend:
                dist.init_process_group(group_backend, store=store, rank=rank, world_size=world)
                # A rank that dies at once must not break its peers' set-up.
                dist.all_reduce(torch.zeros(1, device="cpu"))
                dist.group.WORLD.set_timeout(pg_timeout)
                warnings.simplefilter("error")
                if backend.device != "cuda":
                    return fn(rank, world, *args)
                warnings.filterwarnings("ignore", CUDA_REMARKS)
                # Unpickling a tensor on a card would start CUDA in the parent.
                return tree_map_only(torch.Tensor, torch.Tensor.cpu, fn(rank, world, *args))

        processes = []
        for rank in range(world):
            processes.append(_Process(rank, main, Path(tmp, f"stack{rank}")))
            cleanup.callback(processes[-1].reap)
        return _collect(processes, timeout, may_die)


def on_ranks(*worlds, **options):
    """Run a test `(rank, world, ...)` on ranks, once per world size. `options` go to run_ranks.

    Other arguments come from fixtures and `pytest.mark.parametrize`, as usual.
    """

    def decorate(test):
        @functools.wraps(test)
        def launch(world, **kwargs):
            __tracebackhide__ = True
            run_ranks(functools.partial(test, **kwargs), world, **options)

        signature = inspect.signature(test)
        launch.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        return pytest.mark.parametrize("world", worlds, ids="world{}".format)(launch)

    return decorate


class _Process:
    """One forked rank, which reports once through a pipe and then waits to be killed."""

    def __init__(self, rank, main, stack_path):
        self.rank = rank
        self.stack_path = stack_path
        self.exit_code = None
        self.pipe, child_end = multiprocessing.connection.Pipe(duplex=False)
        _flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._serve(main, child_end)
            finally:
                os._exit(1)
        child_end.close()

    def _serve(self, main, pipe):
        gc.freeze()  # a collection would otherwise copy every page of the parent's objects
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        stack = os.open(self.stack_path, os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR1, stack)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        try:
            report = pickle.dumps((main(self.rank), None))
        except BaseException as error:
            report = pickle.dumps((_portable(error), traceback.format_exc()))
        _flush()
        pipe.send_bytes(report)
        while True:
            signal.pause()

    def fileno(self):
        return self.pipe.fileno()

    def receive(self):
        """(result, None), (exception, traceback), or None if the rank died without reporting."""
        try:
            return pickle.loads(self.pipe.recv_bytes())
        except EOFError:
            return None

    def reap(self):
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGKILL)
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self.pipe.close()
        return self.exit_code

    def describe(self, what):
        stack = self.stack_path.read_text() if self.stack_path.exists() else ""
        return f"rank {self.rank} {what}\n{stack}"


def _collect(processes, timeout, may_die):
    __tracebackhide__ = True
    results = [None] * len(processes)
    deadline = time.monotonic() + timeout
    while processes:
        ready = multiprocessing.connection.wait(processes, deadline - time.monotonic())
        if not ready:
            raise RankError(_describe_hang(processes, timeout))
        reports = {process: process.receive() for process in ready}
        # Deaths come first: they are the cause of whatever the survivors raise.
        for process, report in reports.items():
            code = process.reap() if report is None else None
            if code is not None and process.rank not in may_die:
                how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
                raise RankError(process.describe(f"died with {how}"))
        for process, report in reports.items():
            value, trace = report or (None, None)
            if isinstance(value, _Skip):
                pytest.skip(str(value))
            if trace:
                raise value from RankError(f"on rank {process.rank}:\n{trace}")
            results[process.rank] = value
        processes = [process for process in processes if process not in reports]
    return results


def _describe_hang(processes, timeout):
    for process in processes:
        os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.3)  # for the ranks to write their stacks
    return "\n".join(p.describe(f"is still running after {timeout} s") for p in processes)


class _Skip(Exception):
    """`pytest.skip` on a rank; pytest's own exception cannot be pickled."""


def _portable(error):
    """`error`, or a stand-in if it would not survive pickling or would end the test run."""
    if isinstance(error, pytest.skip.Exception):
        return _Skip(error.msg)
    if isinstance(error, Exception):
        with contextlib.suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return AssertionError(f"{type(error).__name__}: {error}")


def _flush():
    sys.stdout.flush()
    sys.stderr.flush()
