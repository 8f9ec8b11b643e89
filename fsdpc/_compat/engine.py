"""Lends the engine the parts of torch that it calls at every step. See csrc/python/torch.h."""

import functools
import types

import torch
from torch.distributed.tensor import DTensor

from fsdpc import _C, _compat
from fsdpc._compat import devices, spmd, transforms
from fsdpc._compat.tensors import PLAIN


def spares_for(device: torch.device) -> _C.Spares:
    recycles = devices.recycles_memory(device) and _compat.move_memory is not None
    return _C.Spares(functools.partial(torch.UntypedStorage, device=device) if recycles else None)


_parts = types.SimpleNamespace(
    quiet=_compat.quick_attributes,
    dtensor=DTensor,
    wrap=DTensor.__new__,  # its __init__ does nothing
    wrap_keywords=("requires_grad",),
    plain_types=PLAIN,
    increment_version=torch._C._increment_version,
    move_memory=_compat.move_memory,
    allow_access=_compat.allow_access if _compat.CAN_GUARD else None,
    forbid_access=_compat.forbid_access if _compat.CAN_GUARD else None,
    profiler=torch.autograd.profiler,
    profiled=_compat.profiled,
    current_backward=_compat.current_backward,
    is_grad_enabled=torch.is_grad_enabled,
    transforms_are_active=transforms.are_active,
    outside_transforms=transforms.outside,
)
_C.lend_torch(_parts)
NO_SPARES = _C.Spares(None)


@functools.cache
def hide_from_type_checker() -> None:
    """That of `spmd_types` refuses the engine's own tensors, much as a transform would."""
    _parts.transforms_are_active = lambda: transforms.are_active() or spmd.is_checking()
    _parts.outside_transforms = functools.partial(spmd.unchecked, transforms.outside)
    _C.lend_torch(_parts)
