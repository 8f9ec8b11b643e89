"""What differs between the CPU and CUDA."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh

from fsdpc import _C
from fsdpc._settings import open_cpu

DRIVER_LIBRARY = "libcuda.so.1"
_DLPACK_CUDA = 2


def mesh_device(mesh: DeviceMesh) -> torch.device:
    """Where this rank keeps its shards: the CPU, or the current CUDA device."""
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    if mesh.device_type != "cuda" or torch.version.hip:
        kind = "ROCm" if mesh.device_type == "cuda" else mesh.device_type
        raise NotImplementedError(
            f"fsdpc runs on the CPU and on NVIDIA GPUs, not on {kind}; "
            'pass mesh=init_device_mesh("cpu", (world_size,)), or use torch\'s fully_shard'
        )
    return torch.device("cuda", torch.cuda.current_device())


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


def open_device(device: torch.device) -> _C.Device:
    """The engine's side of a device. Raises OSError, with the remedy, if CUDA is unusable."""
    if device.type == "cuda":
        return _open_cuda(torch.cuda.current_device() if device.index is None else device.index)
    return open_cpu()


def nccl_library(device: torch.device) -> str | None:
    """The NCCL to load, or None if the device cannot use one."""
    if device.type != "cuda":
        return None
    # The loader answers a soname with the copy that is already in the process, which is torch's.
    return os.environ.get("FSDPC_NCCL_LIBRARY") or "libnccl.so.2"


def has_symmetric_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def recycles_memory(device: torch.device) -> bool:
    """Whether keeping freed memory for the next gather pays. CUDA's allocator does that itself."""
    return device.type == "cpu"


def input_device(device: torch.device) -> torch.device | None:
    """Where a root moves its inputs, or None if it leaves them where they are."""
    return None if device.type == "cpu" else device


def offloaded(tensor: torch.Tensor, device: torch.device, pin: bool) -> torch.Tensor:
    """A tensor in host memory, pinned if that is asked for and helps copies to `device`."""
    tensor = tensor.cpu()
    return tensor.pin_memory() if pin and device.type == "cuda" else tensor


def why_no_cuda() -> str | None:
    """What keeps torch from using an NVIDIA GPU here, if anything does."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "torch finds no usable GPU"


def nvrtc_libraries() -> tuple[str, ...]:
    """Where NVRTC may be, best first: NVIDIA's wheels, the toolkit, then the loader's own path."""
    # Every driver that runs torch can load what an NVRTC of torch's major version compiles.
    majors = ["13", "12"]
    if torch.version.cuda:
        majors.insert(0, torch.version.cuda.partition(".")[0])
    sites = [Path(torch.__file__).parent.parent, *map(Path, sys.path)]
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    libraries = []
    for major in majors:
        soname = f"libnvrtc.so.{major}"
        wheels = (f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib")
        folders = [*(site / wheel for site in sites for wheel in wheels), Path(toolkit, "lib64")]
        found = next((path for path in folders if os.path.isfile(path / soname)), None)
        libraries.append(str(found / soname) if found else soname)
    return tuple(dict.fromkeys(libraries))


@functools.cache
def _open_cuda(index: int) -> _C.Device:
    torch.cuda.init()  # its allocator, which the engine calls from C
    exchange = torch.Tensor.__dlpack_c_exchange_api__
    empty = functools.partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda", index))
    return _C.cuda_device(
        exchange, empty, _DLPACK_CUDA, index, index, DRIVER_LIBRARY, nvrtc_libraries()
    )


def trim_heap() -> None:
    """Give the host's freed pages back."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
