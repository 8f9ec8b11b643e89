"""What torch's pipelines, and its `register_fsdp_forward_method`, take for FSDP2's state."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fsdpc._compat import fsdp2
from fsdpc._compat.fsdp2 import state_of
from fsdpc._units.model import end_backward, model_of, unsettled
from fsdpc._units.unit import Unit


class State:
    """Stands for FSDP2's state, its context and its parameter groups at once."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        # A pipeline defers its wait for a reduction only if each stage has one of its own.
        self._comm_ctx = object()

    # For torch's register_fsdp_forward_method.

    def _pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.unit.before_forward(module, args, kwargs)

    def _post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        try:
            return self.unit.after_forward(module, args, output)
        finally:
            self.unit.close_call(module)

    # For torch.distributed.pipelining, which up to torch 2.14 ends a step's backwards by hand.

    @property
    def _state_ctx(self) -> "State":
        return self

    @property
    def all_states(self) -> list["State"]:
        return [self]

    _fsdp_param_groups = all_states
    _fsdp_param_group = _state_ctx  # in torch 2.11

    def post_backward(self) -> None:
        for unit in self.unit.model.units:
            unit.begin_backward()

    @torch.no_grad()
    def _root_post_backward_final_callback(self) -> None:
        end_backward([model_of(self.unit)], spent=True)


@contextlib.contextmanager
def _half_backward(unit: Unit) -> Iterator[None]:
    unit.begin_half()
    try:
        yield
    except BaseException:
        unit.end_half(False)
        raise
    unit.end_half(True)
    unsettled.add(model_of(unit))


@functools.cache
def follow_split_backwards() -> None:
    """A pipeline stage makes the same calls on its module for half a backward as for a whole."""
    stage_class = fsdp2.stage_class()
    original = stage_class.backward_maybe_with_nosync

    @functools.wraps(original)
    def backward(stage: Any, backward_type: str, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if backward_type != "full" and isinstance(state_of(stage.submod), State):
                stage.submod.set_requires_gradient_sync(False)
                states = filter(None, map(state_of, stage.submod.modules()))
                for unit in dict.fromkeys(s.unit for s in states if isinstance(s, State)):
                    stack.enter_context(_half_backward(unit))
            return original(stage, backward_type, *args, **kwargs)

    stage_class.backward_maybe_with_nosync = backward
