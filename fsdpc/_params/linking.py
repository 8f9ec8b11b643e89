"""Puts a sharded tensor's whole or local value into a graph, whose gradients are then averaged.

Callers have switched `__torch_function__` off.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fsdpc._compat import dtensors
from fsdpc._params.bucket import Bucket, bucket_of
from fsdpc._params.slots import Slot
from fsdpc._params.wholes import averaged, joined


def whole_with_gradient(tensor: DTensor, slot: Slot) -> Tensor:
    """Collective. The shard's own gradient goes to the engine, to be reduced with the unit's."""
    bucket = bucket_of(slot)
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return joined(tensor)
    if tensor is slot.shard and bucket is not None and (leaf := bucket.leaf_for(slot)) is not None:
        return _Linked.apply(leaf, functools.partial(joined, tensor))  # type: ignore[no-any-return]
    everywhere = [Replicate()] * tensor.device_mesh.ndim
    return local_with_gradient(tensor.redistribute(placements=everywhere), slot)


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, make: Any) -> Tensor:
        return make()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


def local_with_gradient(tensor: DTensor, slot: Slot) -> Tensor:
    """`to_local()`. Torch would take each rank's gradient of a replicated tensor for the mean."""
    local, bucket = tensor.to_local(), bucket_of(slot)
    if bucket is not None and local.grad_fn is not None:
        mesh, ours = tensor.device_mesh, set(bucket.data.mesh.mesh.flatten().tolist())
        copies = [
            mesh.get_group(dim)
            for dim, placement in enumerate(tensor.placements)
            if placement.is_replicate()
            and ours.issuperset(dist.get_process_group_ranks(mesh.get_group(dim)))
        ]
        if copies:
            local.grad_fn.register_prehook(functools.partial(_average_first, copies, bucket))
    return dtensors.settled(local)


def _average_first(over: list[dist.ProcessGroup], bucket: Bucket, grads: Any) -> Any:
    return None if grads[0] is None else (averaged(grads[0], over, bucket.scale),)
