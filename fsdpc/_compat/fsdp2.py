"""What torch and its neighbours reach for inside FSDP2, given for an fsdpc module."""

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

# Torch's own, also while it is patched.
fully_shard = getattr(_fully_shard.fully_shard, "fsdpc_replaces", _fully_shard.fully_shard)
# `fully_shard.state(module)` looks a state up under the function that it decorates.
_OWNER = fully_shard.__wrapped__  # type: ignore[union-attr]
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


def plain_class(kind: type) -> Any:
    """What a module of this class was before `fully_shard`."""
    sharded = torch.distributed.fsdp.FSDPModule
    return next(base for base in kind.__mro__ if not issubclass(base, sharded))


def register_state(module: nn.Module, state: object) -> None:
    vars(module).setdefault(STATE_KEY, {})[_OWNER] = state


def stage_class() -> Any:
    """The base of all pipeline stages."""
    return importlib.import_module("torch.distributed.pipelining.stage")._PipelineStageBase


def state_of(module: nn.Module) -> Any:
    """Ours or FSDP2's, or None."""
    return vars(module).get(STATE_KEY, {}).get(_OWNER)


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
