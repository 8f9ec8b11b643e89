"""Torch's private parts of a module's buffers, and of what an operator does with its arguments."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from fsdpc._compat import required

_Mode = required.find("torch.utils._python_dispatch", "TorchDispatchMode")
# Operators that store into their first argument without looking at it.
_STORES = """
    copy_ fill_ zero_ set_ resize_ resize_as_ _foreach_copy_ _foreach_zero_ index_put_
    _index_put_impl_ index_copy_ index_fill_ masked_fill_ masked_scatter_ scatter_ put_ normal_
    uniform_ random_ bernoulli_ exponential_ geometric_ log_normal_ cauchy_
"""


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def pre_hook_table(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def around_to_empty(around: Callable[[nn.Module, Callable[[], Any]], Any]) -> None:
    """`around` is given the module, and a function that does the emptying."""
    original = nn.Module.to_empty

    @functools.wraps(original)
    def to_empty(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(self, functools.partial(original, self, *args, **kwargs))

    nn.Module.to_empty = to_empty  # type: ignore[assignment]


def in_a_module_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame is not None


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class Accesses(_Mode):  # type: ignore[misc, valid-type]
    """Calls `report(tensor, is_read)` before an operator reads a tensor or stores into it."""

    def __init__(self, report: Callable[[torch.Tensor, bool], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with self:  # in inference mode, `to` and the like arrive whole
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        takes_shape = name.endswith("_like") or name.startswith("new_")
        if not (func.is_view or takes_shape or func.namespace == "c10d"):
            stores = [args[0]] if name in _STORES.split() else []
            outputs = {argument.name for argument in func._schema.arguments if argument.is_out}
            reads = [args[len(stores) :], [v for k, v in kwargs.items() if k not in outputs]]
            for tensor in tensors_in(reads):
                self._report(tensor, True)
            for tensor in tensors_in([stores, [*map(kwargs.get, outputs)]]):
                self._report(tensor, False)
        return func(*args, **kwargs)
