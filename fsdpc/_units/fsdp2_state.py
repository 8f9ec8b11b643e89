"""What torch and torchtitan take for FSDP2's state."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fsdpc._compat import fsdp2
from fsdpc._compat.fsdp2 import state_of
from fsdpc._units.model import end_backward, model_of, unsettled
from fsdpc._units.unit import Unit


def _option(name: str) -> Any:
    return property(
        lambda self: getattr(self.unit.options, name),
        lambda self, value: self.unit.configure(**{name: value}),
    )


@dataclasses.dataclass(unsafe_hash=True)
class State:
    """Stands for FSDP2's state, its context and its parameter groups at once."""

    unit: Unit
    # A pipeline defers its wait for a reduction only if each stage has one of its own.
    _comm_ctx: object = dataclasses.field(default_factory=object, compare=False)

    @property
    def _state_ctx(self) -> "State":
        return self

    _fsdp_param_group = _state_ctx  # in torch 2.11

    @property
    def _fsdp_param_groups(self) -> list["State"]:
        return [self]

    @property
    def all_states(self) -> list["State"]:
        return list(map(State, model_of(self.unit).units))

    # For torch's register_fsdp_forward_method.

    def _pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.unit.before_forward(module, args, kwargs)

    def _post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        try:
            return self.unit.after_forward(module, args, output)
        finally:
            self.unit.close_call(module)

    # For torch.distributed.pipelining, which up to torch 2.14 ends a step's backwards by hand.

    def post_backward(self) -> None:
        self.unit.begin_backward()

    @torch.no_grad()
    def _root_post_backward_final_callback(self) -> None:
        end_backward([model_of(self.unit)], spent=True)

    # For torchtitan, which saves and changes the settings around its loss in chunks.

    post_forward_mesh_info = _auto_reshard_after_forward = _option("reshard_after_forward")
    reshard_after_backward = _option("reshard_after_backward")
    reduce_grads = _option("sync")
    all_reduce_grads = _option("all_reduce")

    @property
    def is_last_backward(self) -> bool:
        return model_of(self.unit).is_last_backward

    @is_last_backward.setter
    def is_last_backward(self, value: bool) -> None:
        model_of(self.unit).is_last_backward = value

    @property
    def manual_backward_finalization(self) -> bool:
        return any(unit.options.manual for unit in model_of(self.unit).units)

    @property
    def _post_backward_pending(self) -> bool:
        return any(bucket.reducer.unsynced for bucket in self.unit.buckets)

    _partial_reduce_output = None  # the above covers sums that the replicas have yet to share

    @property
    def _modules_to_run_forward(self) -> set[nn.Module]:
        """A list's visit ends with the outermost call, so none is ever left to finish by hand."""
        return set()

    @property
    def fsdp_params(self) -> list[Any]:
        return [SimpleNamespace(sharded_param=slot.shard) for slot in self.unit.slots()]

    def _lazy_init(self) -> None:
        """Units are linked as they are sharded."""

    def reshard(self) -> None:
        self.unit.reshard()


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
