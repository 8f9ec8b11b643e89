"""The dtypes that a gradient has on its way from autograd, through the reduction, to the shard."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fsdpc import _C
from fsdpc._comm.c10d import Peers

_SUMMABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
)


class GradientDtypes(NamedTuple):
    gathered: torch.dtype | None  # the gathered parameter's `grad_dtype`; None casts nothing
    reduce: torch.dtype
    sharded: torch.dtype | None  # None: as it arrives
    is_free: bool  # the shard's `grad_dtype` is None, so its `.grad` may have any dtype


def planned_grad_dtype(param: torch.Tensor, compute: torch.dtype | None) -> torch.dtype:
    """What the engine takes for its `grad_dtype`. For None, one that holds the usual arrivals."""
    if param.dtype not in _SUMMABLE:
        return param.dtype
    least = torch.float64 if compute is torch.float64 and not param.is_complex() else torch.float32
    return param.grad_dtype or torch.promote_types(param.dtype, least)


def gradient_dtypes(
    param: torch.Tensor, compute: torch.dtype, reduce_dtype: torch.dtype | None
) -> GradientDtypes:
    master, planned = param.dtype, planned_grad_dtype(param, compute)
    if master not in _SUMMABLE:
        return GradientDtypes(compute, master, master, False)
    asked = None if master.is_complex else reduce_dtype
    reduce = asked or planned
    if param.grad_dtype is None:
        return GradientDtypes(None, reduce, asked, True)
    gathered: torch.dtype | None
    if compute is reduce or compute.itemsize > reduce.itemsize:
        gathered = compute
    elif compute is master and planned.itemsize > master.itemsize:
        gathered = planned  # as unsharded, where a weight's several uses add up in it
    else:  # a wide gradient stays wide, and the engine widens a narrow one as it reads it
        gathered = None
    return GradientDtypes(gathered, reduce, planned, False)


class Arrivals:
    """The dtypes in which some parameters' gradients have arrived since their last reduction."""

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices
        self.forget()

    def forget(self) -> None:
        self._masks = [0] * len(self.indices)

    def forget_one(self, index: int) -> None:
        if (place := bisect.bisect(self.indices, index) - 1) >= 0 and self.indices[place] == index:
            self._masks[place] = 0

    def note(self, gradients: Sequence[torch.Tensor | None]) -> None:
        for place, index in enumerate(self.indices):
            if (gradient := gradients[index]) is not None and gradient.dtype in _SUMMABLE:
                self._masks[place] |= 1 << _SUMMABLE.index(gradient.dtype)

    def share(self, peers: Peers) -> None:
        """Collective. Adds what the other ranks have noted."""
        masks = self._masks
        if peers.world > 1:
            for place, mask in enumerate(peers.exchange(_C.SETUP_LANE, bytes(masks), True)):
                masks[place % len(masks)] |= mask

    def take(self) -> dict[int, torch.dtype]:
        """The dtype that holds what has been noted, which is then forgotten."""
        masks = self._masks
        self.forget()
        return {
            index: functools.reduce(
                torch.promote_types, [d for bit, d in enumerate(_SUMMABLE) if mask >> bit & 1]
            )
            for index, mask in zip(self.indices, masks, strict=True)
            if mask
        }
