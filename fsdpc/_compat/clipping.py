"""Torch's gradient clipping by the largest entry, made right for sharded gradients.

DTensor leaves that norm as each rank's own until it is used, and then takes a maximum that drops
NaN. It also refuses an empty shard, on that rank alone, so the others wait. Other norms are sums,
and need no help.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.utils import clip_grad

from fsdpc._compat.overrides import watch_of


@functools.cache
def mend_the_inf_norm() -> None:
    """Wrap the function behind `clip_grad_norm_` and `get_total_norm`, once."""
    original = clip_grad._get_total_norm

    @functools.wraps(original)
    def get_total_norm(
        tensors: torch.Tensor | Iterable[torch.Tensor],
        norm_type: float = 2.0,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        if float(norm_type) == math.inf:
            tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
            shards = [t for t in tensors if isinstance(t, DTensor) and not _is_partial(t)]
            if len(shards) == len(tensors) and len({t.device_mesh for t in shards}) == 1:
                tensors = [_largest(shards)]
        norm = original(tensors, norm_type, *args, **kwargs)
        if isinstance(norm, DTensor) and watch_of(norm):  # so that one rank alone can log it
            return norm.redistribute(placements=[Replicate()] * norm.device_mesh.ndim)
        return norm

    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = get_total_norm


def before_clipping(prepare: Callable[[Any], Any]) -> None:
    """Pass the parameters of torch's two functions through `prepare`, wherever they were imported.

    Each is a wrapper that switches gradients off, and its closure holds the function proper.
    """

    def prepared(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = parameters if torch.compiler.is_compiling() else prepare(parameters)
        return original(parameters, *args, **kwargs)

    for wrapper in (clip_grad.clip_grad_norm_, clip_grad.clip_grad_value_):
        for cell in wrapper.__closure__ or ():
            if (original := cell.cell_contents) is inspect.unwrap(wrapper):
                cell.cell_contents = functools.partial(prepared, original)


def _is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


@torch.no_grad()
def _largest(tensors: list[DTensor]) -> DTensor:
    mesh, shards = tensors[0].device_mesh, [tensor.to_local() for tensor in tensors]
    padded = [shard if shard.numel() else shard.new_zeros(1) for shard in shards]
    mine = torch.stack([torch.linalg.vector_norm(shard, math.inf) for shard in padded]).amax()
    every = DTensor.from_local(mine.view(1), mesh, [Shard(0)] * mesh.ndim).full_tensor()
    return DTensor.from_local(every.amax(), mesh, [Replicate()] * mesh.ndim)
