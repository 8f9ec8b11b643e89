"""The environment variables that choose among the engine's ways. Nothing here imports torch."""

import os

from fsdpc import _C

_CHOICES = {
    "FSDPC_TRANSPORT": ("shm", "nccl", "c10d"),
    "FSDPC_GATHER": ("direct", "packed"),
    "FSDPC_SHM_OVERLAP": ("on", "off"),
}


def transport_settings() -> dict[str, str]:
    """Those on which the ranks must agree, with "" for one that is not set."""
    settings = {name: os.environ.get(name, "") for name in _CHOICES}
    for name, value in settings.items():
        if value and value not in _CHOICES[name]:
            *most, last = _CHOICES[name]
            raise ValueError(f"{name} must be {', '.join(most)} or {last}, not {value!r}")
    return settings


def open_cpu() -> _C.Device:
    """The CPU with the kernels that are asked for, or else with its best."""
    try:
        return _C.Device(os.environ.get("FSDPC_CPU_KERNELS"))
    except ValueError as error:
        raise ValueError(f"FSDPC_CPU_KERNELS: {error}") from None
