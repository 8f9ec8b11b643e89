"""A parameter's `grad_dtype`: whether the user chose it, and gradients that have it."""

import torch
from torch.distributed.tensor import DTensor

from fsdpc._compat import quick_attributes


def is_chosen(param: torch.Tensor) -> bool:
    """Whether `grad_dtype` was assigned. If not, it follows the parameter's dtype through casts."""
    with quick_attributes():
        if not (param.is_floating_point() or param.is_complex()):
            return False
        if param.grad_dtype is not param.dtype:
            return True
        told = getattr(param, "_has_grad_dtype_override", None)
        return _outlasts_a_cast(param) if told is None else told


@torch.inference_mode(False)
def _outlasts_a_cast(param: torch.Tensor) -> bool:
    """Up to torch 2.14 nothing else tells, so the parameter has another dtype for a moment."""
    values = param.data
    other = torch.float32 if param.dtype is torch.float64 else torch.float64
    if type(values) is torch.Tensor:
        blank = values.new_empty(0, dtype=other)
    elif type(values) is DTensor:
        blank = torch.Tensor._make_wrapper_subclass(DTensor, (0,), dtype=other, device=param.device)
    else:
        return False
    try:
        param.data = blank
        return param.grad_dtype is not other
    finally:
        param.data = values


def choose(param: torch.Tensor, dtype: torch.dtype | None) -> None:
    """Assign `grad_dtype`, which torch refuses while there is a gradient of another dtype."""
    with quick_attributes():
        gradient, param.grad = param.grad, None
        param.grad_dtype = dtype
        if gradient is not None:
            param.grad = gradient.to(dtype or gradient.dtype)
