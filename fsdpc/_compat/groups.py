"""Torch's private and renamed parts of process groups."""

import atexit
import contextlib
import datetime
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions
from torch.distributed.distributed_c10d import _get_process_group_store
from torch.utils._python_dispatch import _disable_current_modes

# The second names are those before torch 2.13.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_NOTHING = contextlib.nullcontext()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """None for a group that is written in Python, or has nothing for the device."""
    known = any(device.type == other.type for other in group._device_types)
    backend = group._get_backend(device) if known else None
    return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL


@functools.cache
def pause_at_exit() -> None:
    """Let Gloo's threads free the tensors of their last collectives, which takes the GIL.

    Once Python is shutting down, that aborts the process. Nothing can wait for those threads: a
    mesh keeps its groups alive, also after `destroy_process_group`.
    """
    atexit.register(time.sleep, 0.05)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> datetime.timedelta:
    options = getattr(backend_of(group, device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def is_gloo_on_cpu(group: dist.ProcessGroup, device: torch.device) -> bool:
    return device.type == "cpu" and isinstance(backend_of(group, device), dist.ProcessGroupGloo)


def exchange_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where a group takes small messages: on the CPU if it can."""
    cpu = torch.device("cpu")
    return device if backend_of(group, cpu) is None else cpu


def host_of(group: dist.ProcessGroup) -> str | None:
    """The host at which the ranks met, if they did so over TCP."""
    store = _get_process_group_store(group)
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def private_gloo(
    group: dist.ProcessGroup, key: str, address: str, timeout: datetime.timedelta
) -> Any:
    """Collective. Unlike `new_group`, it needs nothing of the ranks outside `group`."""
    store = dist.PrefixStore(key, _get_process_group_store(group))
    gloo: Any = dist.ProcessGroupGloo
    if not address:
        return gloo(store, group.rank(), group.size(), timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, group.rank(), group.size(), options)


def start_gloo_gather(
    gloo: Any, received: list[torch.Tensor], sent: torch.Tensor, timeout: datetime.timedelta
) -> dist.Work:
    options = AllgatherOptions()
    options.timeout = timeout
    return gloo.allgather([received], [sent], options)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For communication, which must not depend on the modes that the model runs in.

    Selective checkpointing, for one, expects the same operators when it runs a forward again.
    """
    has_modes = torch._C._len_torch_dispatch_stack() > 0
    with torch.inference_mode(False), _disable_current_modes() if has_modes else _NOTHING:
        yield
