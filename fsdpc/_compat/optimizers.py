"""Torch's private parts of optimizers and of the gradient scaler."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch._subclasses import FakeTensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from fsdpc._compat.dtensors import same_sharding


class ScalesItsGradients:
    """A scaler gives such an optimizer `grad_scale` and `found_inf`, and always calls its step."""

    _step_supports_amp_scaling = True


def around_unscaling(around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """`around(optimizer, unscale)`. That says, by device, whether the scaler found an overflow."""
    original = GradScaler._unscale_grads_

    @functools.wraps(original)
    def unscale(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return around(optimizer, functools.partial(original, scaler, optimizer, *args, **kwargs))

    GradScaler._unscale_grads_ = unscale  # type: ignore[assignment]


def around_zero_grad(of_optimizer: Callable[..., None], of_module: Callable[..., None]) -> None:
    """Each is given its object, and a function that does the zeroing."""

    def wrap(owner: Any, around: Callable[..., None]) -> None:
        original = owner.zero_grad

        @functools.wraps(original)
        def zero_grad(self: Any, *args: Any, **kwargs: Any) -> None:
            if torch.compiler.is_compiling():
                return original(self, *args, **kwargs)  # type: ignore[no-any-return]
            return around(self, functools.partial(original, self, *args, **kwargs))

        owner.zero_grad = zero_grad

    wrap(torch.optim.Optimizer, of_optimizer)
    wrap(torch.nn.Module, of_module)


def before_loading(check: Callable[[Any, dict[str, Any]], None]) -> None:
    """For every optimizer's `load_state_dict`."""
    original = torch.optim.Optimizer.load_state_dict

    @functools.wraps(original)
    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        check(self, state_dict)
        original(self, state_dict)

    torch.optim.Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def locals_of(tensors: Sequence[Any]) -> tuple[Any, ...]:
    """The part of each tensor that is on this rank."""
    return tuple([t._local_tensor if isinstance(t, DTensor) else t for t in tensors])


def sharded_alike(params: Sequence[Any], tensors: Sequence[Any]) -> bool:
    """Whether each tensor is spread over the ranks as its parameter is."""
    for param, tensor in zip(params, tensors, strict=True):
        if not isinstance(param, DTensor):
            if isinstance(tensor, DTensor):
                return False
        elif not isinstance(tensor, DTensor) or (
            tensor._spec is not param._spec and not same_sharding(tensor, param)
        ):
            return False
    return True


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def spec_of(tensor: DTensor) -> object:
    """An object that is replaced whenever the tensor's shape or sharding changes."""
    return tensor._spec


def box_of(tensor: DTensor) -> tuple[list[int], list[int]]:
    """Where this rank's part starts in each dimension, and its sizes.

    Torch's own function reads indices back from the default device, for which the host would wait.
    """
    mesh, placements = tensor.device_mesh, tensor.placements
    starts, sizes = [0] * tensor.ndim, list(tensor.shape)
    strided = [i for i, each in enumerate(placements) if isinstance(each, _StridedShard)]
    plain = [i for i, each in enumerate(placements) if isinstance(each, Shard) and i not in strided]
    coordinate = mesh.get_coordinate() or [0] * mesh.ndim
    for i in plain + strided:  # a strided shard cuts what the others have left
        dim = cast(Shard, placements[i]).dim
        chunk = -(-sizes[dim] // mesh.size(i))
        skipped = min(chunk * coordinate[i], sizes[dim])
        starts[dim] += skipped
        sizes[dim] = min(chunk, sizes[dim] - skipped)
    return starts, sizes


def norms(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> torch.Tensor:
    """Each tensor's norm. They share a device and a dtype, and are measured in `dtype`."""
    return torch.stack(torch._foreach_norm(tensors, order, dtype=dtype))


def multiply(tensors: Sequence[torch.Tensor], factor: torch.Tensor | float) -> None:
    torch._foreach_mul_(list(tensors), factor)


def divide(tensors: Sequence[torch.Tensor], divisor: torch.Tensor) -> None:
    torch._foreach_div_(list(tensors), divisor)


def casting_loaded_state() -> contextlib.AbstractContextManager[Any]:
    """`load_state_dict` then gives moments their parameter's dtype, and does not warn."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(False)
