"""`python -m fsdpc info`: what this build holds, and what of it works on this machine."""

import importlib.metadata
import platform
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import torch
import torch.distributed as dist

from fsdpc import _C
from fsdpc._compat import devices

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_PROBE_SECONDS = 10.0

# Each probe describes what it found, or raises OSError with the reason.


def _probe_shm() -> str:
    """Lets two threads meet as ranks do."""
    barrier = threading.Barrier(2, timeout=_PROBE_SECONDS)
    messages = [b"", b""]

    def meet(rank: int) -> None:
        def exchange(lane: int, mine: bytes, wait: bool) -> bytes:
            messages[rank] = mine
            barrier.wait()
            both = b"".join(messages)
            barrier.wait()
            return both

        _C.Comm(_C.Device(None), rank, (0, 1), exchange, lambda: _PROBE_SECONDS).meet_nearby()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(meet, range(2)))
    return "for CPU ranks on one host"


def _probe_c10d() -> str:
    backends = [name for name in ("gloo", "nccl", "mpi", "ucc") if dist.is_backend_available(name)]
    if not backends:
        raise OSError("torch was built without a backend for process groups")
    return f"over torch's {', '.join(backends)}"


def _probe_cuda() -> str:
    if reason := devices.why_no_cuda():
        raise OSError(reason)
    return f"{torch.cuda.get_device_name()}, with kernels for {devices.open_device(_CUDA).name}"


def _probe_nccl() -> str:
    _probe_cuda()
    return f"NCCL {_nccl_version()}"


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _driver_version() -> str:
    return _cuda_version(_C.cuda_driver_version(devices.DRIVER_LIBRARY))


def _nvrtc_version() -> str:
    for library in devices.nvrtc_libraries():
        try:
            return _cuda_version(_C.nvrtc_version(library))
        except OSError:
            continue
    raise OSError("no NVRTC loads")


def _nccl_version() -> str:
    number = _C.nccl_version(devices.nccl_library(_CUDA) or "")
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _if_present(version: Callable[[], str]) -> str | None:
    try:
        return version()
    except (OSError, importlib.metadata.PackageNotFoundError):
        return None


def gather_info() -> dict[str, Any]:
    # The host code for all four is in every build; nvcc decides only when the kernels are compiled.
    probes = {"shm": _probe_shm, "c10d": _probe_c10d, "nccl": _probe_nccl, "cuda": _probe_cuda}
    usable, unusable = {}, {}
    for name, probe in probes.items():
        try:
            usable[name] = probe()
        except (OSError, RuntimeError) as error:
            unusable[name] = str(error)
    return {
        "versions": {
            "fsdpc": _if_present(lambda: importlib.metadata.version("fsdpc")),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": numpy.__version__,
            "cuda_driver": _if_present(_driver_version),
            "nvrtc": _if_present(_nvrtc_version),
            "nccl": _if_present(_nccl_version),
        },
        "instruction_set": devices.open_device(_CPU).name,
        "instruction_sets": _C.cpu_variants(),
        "cuda_architectures": _C.cuda_architectures(),
        "built": list(probes),
        "usable": usable,
        "unusable": unusable,
    }


def as_text(info: dict[str, Any]) -> str:
    compiled = ", ".join(info["cuda_architectures"])
    versions = [(name.replace("_", " "), v or "not found") for name, v in info["versions"].items()]
    kernels = [
        ("cpu", f"{info['instruction_set']} (of {', '.join(info['instruction_sets'])})"),
        ("cuda", compiled or "built without nvcc; NVRTC compiles them at first use"),
    ]
    verdicts = {name: f"usable: {detail}" for name, detail in info["usable"].items()}
    verdicts |= {name: f"not usable: {reason}" for name, reason in info["unusable"].items()}
    built = [(name, verdicts[name]) for name in info["built"]]
    lines = []
    for heading, rows in [("Versions", versions), ("Kernels", kernels), ("Built", built)]:
        lines += [heading, *(f"  {name:<13}{text}" for name, text in rows)]
    return "\n".join(lines)
