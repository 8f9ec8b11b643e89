"""Clipping gradients by their norm over all ranks."""

import contextlib
import functools
import math
import types
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fsdpc import _compat
from fsdpc._comm.across import combined
from fsdpc._compat import devices, dtensors, optimizers
from fsdpc._compat.tensors import PLAIN, are_plain, by_kind
from fsdpc._units.optimizer_hooks import settle_gradients, shards_behind


@torch.no_grad()
@_compat.hide_from_compiler
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for any mix of sharded, replicated and plain parameters.

    Call it on every rank, with the same parameters::

        loss.backward()
        norm = fsdpc.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()

    Returns the norm before clipping: a plain tensor, with the same bits on every rank. A plain
    parameter counts once, by the mean of what it adds on each rank. `foreach` chooses among
    torch's implementations, and here one serves for all.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    max_norm, order = float(max_norm), float(norm_type)
    if not params and isinstance(parameters, types.GeneratorType):
        warnings.warn("there is nothing to clip: the generator is empty or used up", stacklevel=1)
    if strangers := [kind for kind in set(map(type, params)) if not issubclass(kind, Tensor)]:
        raise TypeError(
            f"parameters must be tensors, not {strangers[0].__name__}; pass model.parameters()"
        )
    if not max_norm >= 0 or math.isnan(order):
        raise ValueError(
            f"max_norm must be 0 or more and norm_type a number, not {max_norm} and {order}"
        )
    params = shards_behind(params)
    settle_gradients(params, "clipping")
    with _compat.quick_attributes():
        grads = [grad for param in params if (grad := param.grad) is not None]
    mine = optimizers.locals_of(grads)
    if not params:
        return torch.tensor(0.0)
    device = (mine or optimizers.locals_of(params[:1]))[0].device

    total = _total_norm(params, grads, order, device)
    norm = total.to(_dtype_of_norm(params, mine))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the gradients' norm of order {order} is non-finite ({norm.item()}), so they were not "
            "clipped; skip this step, or pass error_if_nonfinite=False to scale them all the same"
        )
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    if not (_is_on_host(factor) and factor.item() == 1):
        _multiply(mine, factor)
        torch.autograd.graph.increment_version([*grads, *mine])
    return norm


def _is_on_host(number: Tensor) -> bool:
    """Whether reading it is free. A fake tensor has nothing to read."""
    return number.is_cpu and type(number) is Tensor


def _multiply(tensors: Sequence[Tensor], factor: Tensor) -> None:
    for (device, dtype), alike in by_kind(tensors).items():
        number = factor.item() if _is_on_host(factor) else factor.to(device, dtype)
        if are_plain(alike):
            optimizers.multiply(alike, number)
        else:
            for tensor in alike:
                tensor.mul_(number)


def _dtype_of_norm(params: Sequence[Tensor], grads: Sequence[Tensor]) -> torch.dtype:
    """As torch's. Trainable parameters count too, since another rank may have their gradient."""
    with _compat.quick_attributes():
        dtypes = {(p.is_leaf and p.grad_dtype) or p.dtype for p in params if p.requires_grad}
    dtypes |= {grad.dtype for grad in grads}
    return functools.reduce(torch.promote_types, dtypes or {torch.float32}).to_real()


def _total_norm(
    params: Sequence[Tensor], grads: Sequence[Tensor], order: float, device: torch.device
) -> Tensor:
    """An fp64 scalar."""
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    shares = _by_shares(grads)
    if order == 0:  # torch takes the norm of the norms, and so counts gradients that are not zero
        used = [zero if p.grad is None else _is_not_zero(p.grad).to(zero) for p in params]
        return combined(torch.cat(used), params, torch.amax).sum()
    if math.isinf(order):
        extreme = torch.amax if order > 0 else torch.amin
        norms = _norms([tensor for tensors in shares.values() for tensor in tensors], order, zero)
        mine = extreme(torch.cat([zero if order > 0 else zero + math.inf, norms]), 0, keepdim=True)
        return combined(mine, params, extreme)[0]
    # If a rank holds one of n shares, the mean over the ranks of n times its sum is the whole sum.
    mine = zero + sum(n * _sum_of_powers(tensors, order, zero) for n, tensors in shares.items())
    return combined(mine, params, torch.mean)[0] ** (1 / order)


def _by_shares(grads: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    """This rank's part of each gradient, by how many different parts the ranks hold."""
    shares: dict[int, list[Tensor]] = {}
    known: dict[tuple[int, Any], tuple[list[Tensor], bool]] = {}
    for grad in grads:
        if not isinstance(grad, DTensor):
            shares.setdefault(1, []).append(grad)
            continue
        mesh, placements = grad.device_mesh, grad.placements
        if (found := known.get((id(mesh), placements))) is None:
            sizes = zip(mesh.shape, placements, strict=True)
            count = math.prod(n for n, p in sizes if not (p.is_replicate() or p.is_partial()))
            found = shares.setdefault(count, []), any(p.is_partial() for p in placements)
            known[id(mesh), placements] = found
        if found[1]:  # terms of a sum, as in the gradient of a sequence-parallel norm
            summed = [Replicate() if p.is_partial() else p for p in placements]
            found[0].append(dtensors.settled(dtensors.local_of(grad.redistribute(mesh, summed))))
        else:
            found[0].append(dtensors.local_of(grad))
    return shares


def _is_not_zero(grad: Tensor) -> Tensor:
    [[local]] = _by_shares([grad]).values()
    return _values(local).any().reshape(1)


def _sum_of_powers(tensors: list[Tensor], order: float, zero: Tensor) -> Tensor | float:
    if order == 2 and zero.is_cpu and PLAIN.issuperset(map(type, tensors)):
        with contextlib.suppress(ValueError, BufferError, RuntimeError):  # it cannot read one
            if (squares := devices.open_device(zero.device).squares(tuple(tensors))) is not None:
                return sum(squares)
    return _norms(tensors, order, zero).pow(order).sum()


def _norms(tensors: list[Tensor], order: float, zero: Tensor) -> Tensor:
    """Torch's norm of each tensor that is not empty, in no order, like `zero`."""
    dense = [values for tensor in tensors if (values := _values(tensor)).numel()]
    norms = [
        optimizers.norms(alike, order, torch.promote_types(dtype, torch.float32)).to(zero)
        for (_, dtype), alike in by_kind(dense).items()
    ]
    return torch.cat([zero[:0], *norms])


def _values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor
