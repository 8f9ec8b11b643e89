"""Between a sharded tensor and its whole value, with gradients that are averaged over the ranks.

Callers have switched `__torch_function__` off. Those that need the other ranks say so.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from fsdpc import _compat
from fsdpc._compat import devices, dtensors
from fsdpc._params.slots import Slot


def cut(whole: Tensor, like: DTensor) -> Tensor:
    """This rank's part, in memory of its own."""
    parts = distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)
    local = dtensors.local_of(parts)
    return local.to(dtensors.local_of(like).device, copy=_compat.shares_storage(local, whole))


def sharded_like(whole: Tensor, like: DTensor) -> DTensor:
    return dtensors.wrap(cut(whole, like), like.device_mesh, like.placements, whole.shape)


def store(whole: Tensor, target: DTensor) -> None:
    """Write this rank's part. After `t_()` or the like, the target takes the new shape."""
    if whole.shape == target.shape and not any(each.is_partial() for each in target.placements):
        dtensors.local_of(target).copy_(cut(whole, target))
    else:
        dtensors.rebind(target, DTensor.from_local(whole, target.device_mesh))


@torch.no_grad()
def joined(tensor: DTensor) -> Tensor:
    """Collective. The whole value, in memory of its own and outside any graph."""
    local = dtensors.local_of(tensor)
    if local.is_meta:
        return local.new_empty(tensor.shape)
    moved = dtensors.wrap_like(tensor, local.detach().to(devices.mesh_device(tensor.device_mesh)))
    whole = dtensors.settled(moved.full_tensor())
    return whole.clone() if _compat.base_of(whole) is not None or whole is local else whole.detach()


def averaged(gradient: Tensor, over: list[dist.ProcessGroup], scale: float) -> Tensor:
    """Collective. The mean, times `scale`."""
    return _Averaged.apply(gradient, over, scale)  # type: ignore[no-any-return]


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, over: list[dist.ProcessGroup], scale: float) -> Tensor:
        ctx.over, ctx.scale = over, scale
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.to(wide, memory_format=torch.contiguous_format, copy=True)
        for ranks in over:
            dist.all_reduce(total, group=ranks)
            total /= ranks.size()
        return (total * scale).to(gradient.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _Averaged.apply(grads[0], ctx.over, ctx.scale), None, None


def reduced(gradient: Tensor, slot: Slot, scale: float) -> DTensor:
    """Collective. What this rank's gradient of a gathered parameter gives, with the others'."""
    shard = slot.shard
    dtype = shard.grad_dtype or gradient.dtype
    with torch.no_grad():
        local = slot.sharding.local_gradient(gradient.detach(), dtype).to(dtype)
        rows = slot.sharding.rows_of(averaged(local, slot.sharding.data.groups, scale))
        result = dtensors.wrap_gradient(shard, rows.to(shard.device, copy=True))
    return with_graph(result, [gradient]) if gradient.requires_grad else result


def with_graph(total: DTensor, terms: list[Tensor]) -> DTensor:
    """A sharded gradient, as a function of this rank's `terms` in it, for `create_graph`."""
    with torch.enable_grad():
        anchor = torch.empty(0, requires_grad=True)  # every rank must join the backward's gather
        return _Reduced.apply(total, anchor, *terms)  # type: ignore[no-any-return]


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: DTensor, anchor: Tensor, *terms: Tensor) -> DTensor:
        ctx.parallel = [
            (t.device_mesh, t.placements) if type(t) is DTensor else None for t in terms
        ]
        return dtensors.wrap_like(total, dtensors.local_of(total))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        # The ranks' results are averaged again on their way to the shards, so nothing is divided.
        with _compat.quick_attributes():
            whole = dtensors.settled(grads[0].full_tensor())
        terms = [
            whole if own is None else distribute_tensor(whole.detach(), *own, src_data_rank=None)
            for own in ctx.parallel
        ]
        return grads[0] if ctx.needs_input_grad[0] else None, None, *terms


def bits(tensor: Tensor) -> Tensor:
    """One row of bytes for each element, so that NaN equals itself."""
    return tensor.contiguous().view(-1).view(torch.uint8).view(-1, tensor.itemsize)


@torch.no_grad()
def merge(edited: Tensor, slot: Slot, is_fake: bool) -> None:
    """Collective. Write to a shard what any rank has changed in its gathered parameter.

    Where ranks disagree, the first counts. What none has changed keeps the master's precision.
    """
    local, data, dim = dtensors.local_of(slot.shard), slot.sharding.data, slot.sharding.dim
    before = local.to(data.device, edited.dtype)
    if data.world == 1 or is_fake:
        offers = slot.sharding.rows_of(edited)[None]
    elif edited.ndim == 0:
        offers = _from_each_rank(edited, data.shard_group)
    else:
        rows = edited.movedim(dim, 0)
        padded = rows.new_zeros(-(-len(rows) // data.world) * data.world, *rows.shape[1:])
        padded[: len(rows)] = rows
        received = torch.empty_like(padded)
        dist.all_to_all_single(bits(received), bits(padded), group=data.shard_group)
        offers = received.unflatten(0, (data.world, -1))[:, : local.shape[dim]].movedim(1, dim + 1)
    after = _first_change(offers, before)
    if data.replica_group is not None and data.replica_group.size() > 1 and not is_fake:
        after = _first_change(_from_each_rank(after, data.replica_group), before)
    local.copy_(torch.where(_differs(after, before), after, local.to(data.device)))


def _differs(a: Tensor, b: Tensor) -> Tensor:
    return (bits(a) != bits(b)).any(1).view(a.shape)


def _first_change(offers: Tensor, before: Tensor) -> Tensor:
    after = before
    for offer in reversed(offers.unbind()):
        after = torch.where(_differs(offer, before), offer, after)
    return after


def _from_each_rank(values: Tensor, ranks: dist.ProcessGroup | None) -> Tensor:
    assert ranks is not None
    every = values.new_empty(ranks.size(), *values.shape)
    dist.all_gather([bits(each) for each in every], bits(values), group=ranks)
    return every
