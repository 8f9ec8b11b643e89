"""Measuring and limiting a rank's memory."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

import torch

from fsdpc._compat import devices


def held(device: torch.device) -> int:
    """Bytes in tensors on a card, or resident on the CPU, once garbage is gone."""
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    devices.trim_heap()
    return _status("VmRSS")


def reset_peak(device: torch.device) -> bool:
    """Start `peak` from what is held now. Returns whether the kernel can."""
    held(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return True
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _status("VmHWM")


def outside_torch(local_world: int) -> int:
    """This rank's share of its card's memory that torch's allocator does not hold."""
    free, total = torch.cuda.mem_get_info()
    neighbours = range(torch.cuda.current_device(), local_world, torch.cuda.device_count())
    return (total - free) // len(neighbours) - torch.cuda.memory_reserved()


@contextlib.contextmanager
def card_full() -> Iterator[None]:
    """Torch's allocator gets no more of the card, so only small requests can still be met."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
