"""The levels of `torch.func`'s transforms, and the tangents of forward-mode differentiation.

Inside a transform a tensor is a wrapper around a tensor of the level below. Each of them, and each
one's tangent, may have an autograd graph of its own.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

T = TypeVar("T")

_pop = torch._C._functorch.pop_dynamic_layer_stack
_push = torch._C._functorch.push_dynamic_layer_stack
_top = torch._C._functorch.peek_interpreter_stack
_is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
_unwrap = torch._C._functorch.get_unwrapped
_level_of = torch._C._functorch.maybe_get_level

are_active: Callable[[], bool] = torch._C._are_functorch_transforms_active


def are_in_use() -> bool:
    """Whether a tensor may be a wrapper, or have a tangent."""
    return are_active() or forward_ad._current_level >= 0


def is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


@contextlib.contextmanager
def _without_levels_above(level: int) -> Iterator[None]:
    levels = []
    try:
        while (top := _top()) is not None and top.level() > level:
            levels.append(_pop())
        yield
    finally:
        for taken in reversed(levels):
            _push(taken)


def outside(work: Callable[..., T], *args: Any) -> T:
    """Do the work on plain tensors. A transform would wrap all that it makes, and refuse writes."""
    with _without_levels_above(0):
        return work(*args)


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    while _is_wrapper(tensor):
        tensor = _unwrap(tensor)
    return tensor


def strands_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors, what they wrap and the tangents of all these, where they are in a graph."""
    found: dict[int, torch.Tensor] = {}
    stack = list(tensors)
    while stack:
        if id(tensor := stack.pop()) not in found:
            found[id(tensor)] = tensor
            if _is_wrapper(tensor):
                stack.append(_unwrap(tensor))
            if (tangent := _tangent_of(tensor)) is not None:
                stack.append(tangent)
    return [tensor for tensor in found.values() if tensor.requires_grad]


def _tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    if forward_ad._current_level < 0 or tensor.layout is not torch.strided:
        return None
    if torch._C._functorch.is_legacy_batchedtensor(tensor):  # of torch.autograd.functional
        return None
    # An operator sees only the tangent of the topmost level.
    with _without_levels_above(max(_level_of(tensor), 0)), torch.no_grad():
        if _is_wrapper(tensor):
            top = _top()
            if top is None or top.key() != torch._C._functorch.TransformType.Jvp:
                return None
        return forward_ad.unpack_dual(tensor).tangent
