"""Torch's own NCCL communicator: how to borrow it, and how to learn that it is about to end."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdpc._compat import groups


def has_none(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the group surely runs no NCCL of its own on the device."""
    backend = groups.backend_of(group, device)
    return backend is None or isinstance(backend, dist.ProcessGroupGloo)


def is_torchs_library(library: str) -> bool:
    """A communicator means nothing to another copy of NCCL, even of the same version."""
    try:
        both = [ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cuda.so"))]
        both.append(ctypes.CDLL(library))
        torchs, ours = (ctypes.cast(each.ncclAllGather, ctypes.c_void_p).value for each in both)
    except (OSError, AttributeError):
        return False
    return torchs == ours


@groups.unobserved()
def borrow(
    group: dist.ProcessGroup, device: torch.device, library: str
) -> Callable[[], int] | None:
    """Collective. A function that gives the present address of the group's communicator."""
    fetch = getattr(groups.backend_of(group, device), "_comm_ptr", None)
    if fetch is None:
        return None
    dist.all_reduce(torch.zeros(1, device=device), group=group)  # which makes a lazy one

    def on_device() -> int:
        with torch.get_device_module(device).device(device):
            return fetch()

    # Torch looks it up by the current device, and switching to ours costs more than all else here.
    def address() -> int:
        return first if fetch() == first else on_device()

    first = on_device()
    return address if first and is_torchs_library(library) else None


@functools.cache
def call_before_a_group_ends(callback: Callable[[dist.ProcessGroup, bool], None]) -> None:
    """`callback` gets the group, and whether all its ranks are shutting it down in order."""
    groups_class: Any = dist.ProcessGroup
    torchs_shutdown, torchs_abort = groups_class.shutdown, groups_class.abort

    # By these names, pybind11 tells that a subclass's method has called its base's.
    def shutdown(self: dist.ProcessGroup) -> None:
        callback(self, True)
        torchs_shutdown(self)

    def abort(self: dist.ProcessGroup) -> None:
        callback(self, False)
        torchs_abort(self)

    groups_class.shutdown, groups_class.abort = shutdown, abort
