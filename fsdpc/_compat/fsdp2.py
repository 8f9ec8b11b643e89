"""What torch and its neighbours reach for inside FSDP2, given for an fsdpc module."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.contract import STATE_KEY
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fully_shard

if TYPE_CHECKING:
    from fsdpc._units.unit import Unit

fully_shard = _fully_shard.fully_shard  # torch's own, also while it is patched
# `fully_shard.state(module)` looks a state up under the function that it decorates.
_OWNER = fully_shard.__wrapped__  # type: ignore[attr-defined]
register_forward_method = _fully_shard.register_fsdp_forward_method


class _ReductionHandle:
    """What `finalize_backward(async_op=True)` returns. For a torch that lacks its own class."""

    def wait(self) -> None:
        """Wait until the shards have their gradients."""


@dataclass(eq=False)
class _AllGatherInput:
    """A tensor that `fsdp_pre_all_gather` wants joined along `dim`. For a torch without the class.

    Example::

        return (AllGatherInput(values, dim=1), AllGatherInput(scales, dim=0)), None
    """

    tensor: torch.Tensor
    dim: int = field(kw_only=True)


try:
    _experimental = importlib.import_module("torch.distributed.fsdp.experimental")
except ImportError:
    _experimental = sys.modules["torch.distributed.fsdp"]  # which has none of its names

if TYPE_CHECKING:
    GradientReductionHandle = _ReductionHandle
    AllGatherInput = _AllGatherInput
else:
    GradientReductionHandle = getattr(
        torch.distributed.fsdp, "GradientReductionHandle", _ReductionHandle
    )
    AllGatherInput = getattr(_experimental, "AllGatherInput", _AllGatherInput)
native_input_function = getattr(_experimental, "reduce_scatter_input_fn_with_native_copy", None)


class State:
    """Stands for FSDP2's state, its context and its parameter groups at once."""

    def __init__(self, unit: "Unit") -> None:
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
            for bucket in unit.buckets:
                bucket.core.begin_backward()

    @torch.no_grad()
    def _root_post_backward_final_callback(self) -> None:
        self.unit.model.end_backward(spent=True)


def register_state(module: nn.Module, unit: "Unit") -> None:
    vars(module).setdefault(STATE_KEY, {})[_OWNER] = State(unit)


def state_of(module: nn.Module) -> Any:
    """Ours or FSDP2's, or None."""
    return vars(module).get(STATE_KEY, {}).get(_OWNER)


@functools.cache
def follow_split_backwards() -> None:
    """A pipeline stage makes the same calls on its module for half a backward as for a whole."""
    stage_class: Any = importlib.import_module(
        "torch.distributed.pipelining.stage"
    )._PipelineStageBase
    original = stage_class.backward_maybe_with_nosync

    @functools.wraps(original)
    def backward(stage: Any, backward_type: str, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if backward_type != "full" and isinstance(state_of(stage.submod), State):
                stage.submod.set_requires_gradient_sync(False)
                states = filter(None, map(state_of, stage.submod.modules()))
                for unit in dict.fromkeys(s.unit for s in states if isinstance(s, State)):
                    stack.enter_context(unit.half_backward())
            return original(stage, backward_type, *args, **kwargs)

    stage_class.backward_maybe_with_nosync = backward


def _collectives(prefix: str, *args: Any) -> tuple[Any, Any]:
    kinds: list[Callable[..., Any] | None] = [
        getattr(_fsdp_collectives, prefix + name, None) for name in ("AllGather", "ReduceScatter")
    ]
    if kinds[0] is None or kinds[1] is None:
        raise NotImplementedError(f"torch {torch.__version__} has no {prefix} collectives")
    return kinds[0](*args), kinds[1](*args)


def collectives_on_group_memory(group: dist.ProcessGroup) -> tuple[Any, Any]:
    return _collectives("ProcessGroupAlloc", group)


def collectives_on_symmetric_memory(group: dist.ProcessGroup, backend: str) -> tuple[Any, Any]:
    return _collectives("SymmMem", group, backend)
