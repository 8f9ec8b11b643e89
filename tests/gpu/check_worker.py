"""A worker of `python -m fsdpc check` that tests start in place of the real one.

    check_worker.py SETTINGS ASSIGNMENT

SETTINGS is JSON. With "doubles", the worker takes the check's paths for a card, on a pretended GPU
with those settings. With "fault", the last rank meets one of `FAULTS` in the stage "collective".
"""

import atexit
import json
import os
import signal
import sys
import types
from pathlib import Path

import torch

from fsdpc._check import kernels, machine, model, rank, steps, worker
from fsdpc._compat import devices


def hang(folder):
    (folder / "hanging").touch()
    while True:
        signal.pause()


def ignore_sigterm_and_hang(folder):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hang(folder)


FAULTS = {
    "hang": hang,
    "deaf": ignore_sigterm_and_hang,
    "crash": lambda folder: os.kill(os.getpid(), signal.SIGKILL),
    "quit": lambda folder: os._exit(0),
    "crash at exit": lambda folder: atexit.register(os._exit, 3),
}


def meet_fault(name, folder):
    def sum_and_spread(rank, original=machine.sum_and_spread):
        FAULTS[name](folder)
        original(rank)

    machine.sum_and_spread = sum_and_spread


def pretend_a_card(folder, settings):
    from doubles.build import library
    from doubles.gpu import Gpu

    gpu = Gpu(library(), folder, **settings)

    class Stream:
        def __init__(self, is_default=False):
            self.handle = None if is_default else gpu.new_stream()

        def wait_stream(self, other):
            gpu.wait_stream(self.handle, other.handle)

    def start(self, assignment, original=rank.Rank.__init__):
        original(self, assignment)
        self.on_card = True
        self.module = types.SimpleNamespace(
            synchronize=torch.cpu.synchronize,
            Stream=Stream,
            current_stream=lambda: Stream(is_default=True),
            stream=lambda stream: gpu.stream(stream.handle),
        )

    def new_mesh(self, backend=None, original=rank.Rank.new_mesh):
        gpu.backends.lends = backend != "gloo"
        return original(self, backend)

    rank.Rank.__init__, rank.Rank.new_mesh = start, new_mesh
    devices.why_no_cuda = lambda: None
    devices.DRIVER_LIBRARY = library()
    devices.nvrtc_libraries = lambda: (library(),)
    torch.cuda.get_device_name = lambda: "A pretended GPU"
    torch.cuda.mem_get_info = lambda: (2**30 - 2**21 * gpu.communicators, 2**30)
    torch.cuda.current_device, torch.cuda.device_count = lambda: 0, lambda: 1
    torch.cuda.set_per_process_memory_fraction = lambda share: gpu.set(
        out_of_memory="" if share else "engine"
    )
    # The doubles watch every access, so they are slow.
    kernels.TIMED["cpu"] = kernels.LARGEST_CHECKED["cpu"] = 10_007
    steps.SHAPES["cpu"], steps.TURNS["cpu"], model.VOCAB = model.Shape("tiny", 64, 2, 8), 1, 64
    return gpu


def main():
    settings = json.loads(sys.argv.pop(1))
    told = json.loads(sys.argv[1])
    folder = Path(settings["folder"])
    (folder / f"{os.getpid()}.pid").touch()
    if "fault" in settings and told["stage"] == "collective" and told["rank"] == told["world"] - 1:
        meet_fault(settings["fault"], folder)
    if "doubles" not in settings:
        return worker.main()
    (folder / told["stage"]).mkdir(exist_ok=True)
    gpu = pretend_a_card(folder / told["stage"], settings["doubles"])
    worker.main()
    gpu.check()


if __name__ == "__main__":
    main()
