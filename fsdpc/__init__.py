"""Fully sharded data-parallel training for PyTorch, with its engine in C.

Change one import, and launch with `torchrun` as before::

    from fsdpc import MixedPrecisionPolicy, fully_shard
"""

import importlib as _importlib
import typing as _typing

__all__ = [
    "CPUOffloadPolicy",
    "DataParallelMeshDims",
    "FSDPModule",
    "GradientReductionHandle",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "UnshardHandle",
    "clip_grad_norm_",
    "experimental",
    "export",
    "flat",
    "fully_shard",
    "gathered",
    "join",
    "optim",
    "patch_torch",
    "register_fsdp_forward_method",
    "report",
    "share_comm_ctx",
    "summary",
]

if _typing.TYPE_CHECKING:
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, UnshardHandle

    from fsdpc import experimental, flat, optim
    from fsdpc._clip import clip_grad_norm_
    from fsdpc._compat.dtensors import DataParallelMeshDims
    from fsdpc._compat.fsdp2 import GradientReductionHandle
    from fsdpc._export import export
    from fsdpc._gathered import gathered
    from fsdpc._join import join
    from fsdpc._module import FSDPModule, register_fsdp_forward_method, share_comm_ctx
    from fsdpc._patch import patch_torch
    from fsdpc._policy import MixedPrecisionPolicy
    from fsdpc._report import report
    from fsdpc._shard import fully_shard
    from fsdpc._summary import summary
else:
    # These load at first use, so that fsdpc.flat works without torch.
    _HOMES = {
        "torch.distributed.fsdp": ["CPUOffloadPolicy", "OffloadPolicy", "UnshardHandle"],
        "fsdpc._clip": ["clip_grad_norm_"],
        "fsdpc._compat.dtensors": ["DataParallelMeshDims"],
        "fsdpc._compat.fsdp2": ["GradientReductionHandle"],
        "fsdpc._export": ["export"],
        "fsdpc._join": ["join"],
        "fsdpc._module": ["FSDPModule", "register_fsdp_forward_method", "share_comm_ctx"],
        "fsdpc._patch": ["patch_torch"],
        "fsdpc._policy": ["MixedPrecisionPolicy"],
        "fsdpc._report": ["report"],
        "fsdpc._shard": ["fully_shard"],
        "fsdpc._summary": ["summary"],
        "fsdpc._gathered": ["gathered"],
    }

    def __getattr__(name: str) -> object:
        if name in ("experimental", "flat", "optim"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # All at once, so that no module first sees torch after patch_torch() has changed it.
        _importlib.import_module(f"{__name__}.optim")
        for home, names in _HOMES.items():
            module = _importlib.import_module(home)
            globals().update({each: getattr(module, each) for each in names})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
