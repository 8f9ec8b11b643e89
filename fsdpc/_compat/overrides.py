"""Torch's private parts of `__torch_function__`, and the calls on a DTensor that pass it by."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

# An instance's own entry under this name is what torch's C++ asks, whatever its class says.
KEY = "__torch_function__"
# Calls a function as if no argument had overridden it.
bypass: Any = torch._C._disabled_torch_function_impl
# The attributes that are private, and only describe a tensor.
DESCRIPTIONS = """
    _base _version _is_view _backward_hooks _post_accumulate_grad_hooks _grad_fn _cdata _use_count
    _is_zerotensor _has_symbolic_sizes_strides _has_grad_dtype_override _python_dispatch
"""


def watch_of(tensor: object) -> Any:
    """A tensor's own `__torch_function__`, or None."""
    found = tensor.__dict__.get(KEY) if isinstance(tensor, torch.Tensor) else None
    return found if hasattr(found, "slot") else None


@functools.cache
def ask_instances() -> None:
    """Torch's Python functions ask the class alone whether to dispatch."""
    original = torch.overrides._get_overloaded_args

    @functools.wraps(original)
    def overloaded(relevant_args: Iterable[Any], get_type_fn: Any = None) -> list[Any]:
        if get_type_fn is not None or not torch._C._is_torch_function_enabled():
            return original(relevant_args, get_type_fn)
        arguments = list(relevant_args)
        watched = [each for each in arguments if watch_of(each)]
        return watched[:1] + original([each for each in arguments if not watch_of(each)])

    torch.overrides._get_overloaded_args = overloaded  # type: ignore[assignment]


def route_method(name: str, route: Callable[..., Any]) -> None:
    """Send a watched tensor's calls of a DTensor method to `route(method, tensor, ...)`."""
    original = getattr(DTensor, name)

    @functools.wraps(original)
    def method(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if name != "full_tensor" or not self.requires_grad:
                return original(self, *args, **kwargs)
        elif not (watch_of(self) and torch._C._is_torch_function_enabled()):
            return original(self, *args, **kwargs)
        return route(original, self, *args, **kwargs)

    setattr(DTensor, name, method)


def after_swaps(follow: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """`.to()` gives a DTensor parameter the contents of another, attributes and all."""
    original = torch.utils.swap_tensors

    @functools.wraps(original)
    def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
        if not (watch_of(t1) or watch_of(t2)):
            return original(t1, t2)
        with torch._C.DisableTorchFunctionSubclass():
            original(t1, t2)
            follow(t1, t2)
            follow(t2, t1)
        return None

    torch.utils.swap_tensors = swap_tensors


def share_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Give `target` the gradient hooks of `source`. Their handles serve for both."""
    if (hooks := source._backward_hooks) is not None and target._backward_hooks is None:
        target._backward_hooks = hooks
    hooks = source._post_accumulate_grad_hooks
    if hooks is not None and target._post_accumulate_grad_hooks is None:
        target._post_accumulate_grad_hooks = hooks


def aten_tags(name: str) -> set[Any] | None:
    """Those of all overloads of an operator, or None if torch has none of that name."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    return {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
