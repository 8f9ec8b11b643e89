"""The gathered copy of a unit's parameters.

Autograd keeps views of it while it is freed between forward and backward, and storage imported by
DLPack cannot be resized. So this one storage is torch's, and the engine fills it.
"""

from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from fsdpc import _C, _compat
from fsdpc._compat import dtensors, grad_dtypes
from fsdpc._compat.tensors import strides_of
from fsdpc._params.leaves import OnGradient, Touches, leaf, point
from fsdpc._params.sharding import Parallel


class Layout(NamedTuple):
    nbytes: int
    places: list[tuple[int, str]]  # each parameter's offset in bytes, and its dtype
    shapes: list[torch.Size]
    parallel: list[Parallel | None]


class Memory(_C.Memory):
    """One storage with a view for each place in a layout. The views outlive the memory."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self._device = device
        self._build_storage()

    @torch.inference_mode(False)
    def _build_storage(self) -> None:
        def view(dtype: torch.dtype, offset: int, shape: torch.Size) -> torch.Tensor:
            # Slices of one tensor would share a version counter.
            empty = torch.empty(0, dtype=dtype, device=self._device)
            return empty.set_(self.storage, offset // dtype.itemsize, shape, strides_of(shape))

        nbytes, places, shapes, _ = self.layout
        self.storage = torch.UntypedStorage(nbytes, device=self._device)
        self.nbytes, self.is_allocated = nbytes, True
        self.flat = view(torch.uint8, 0, torch.Size([nbytes]))
        self.copies = [self.flat]  # a view of each storage that resharding frees
        self.views = [
            view(getattr(torch, dtype), offset, shape)
            for (offset, dtype), shape in zip(places, shapes, strict=True)
        ]

    def _move(self) -> None:
        """`.numpy()` has pinned the storage, so that is left to its holders."""
        self._build_storage()
        self.rebind()

    def rebind(self) -> None:
        """Point whatever was built on the views at them again."""


class Gathered(Memory):
    """A leaf parameter on each view."""

    def __init__(
        self, layout: Layout, device: torch.device, on_gradient: OnGradient, touches: Touches
    ) -> None:
        super().__init__(layout, device)
        self._on_gradient = on_gradient
        self.params = [
            leaf(view, parallel, on_gradient, touches)
            for view, parallel in zip(self.views, layout.parallel, strict=True)
        ]
        self._grad_dtypes: list[torch.dtype | None] = [view.dtype for view in self.views]

    def set_grad_dtypes(self, dtypes: list[torch.dtype | None]) -> None:
        self._grad_dtypes = dtypes
        with _compat.quick_attributes():  # a lent one would answer for its shard
            for param, dtype in zip(self.params, dtypes, strict=True):
                if param.grad_dtype is not dtype:
                    grad_dtypes.choose(param, dtype)

    def rebind(self) -> None:
        """A `.to()` in forward moves a parameter away from the storage."""
        for i, (param, view) in enumerate(zip(self.params, self.views, strict=True)):
            if not isinstance(param, DTensor):
                if not param.is_set_to(view):
                    point(param, view)
            elif param.dtype is not view.dtype or not dtensors.local_of(param).is_set_to(view):
                self.params[i] = leaf(view, self.layout.parallel[i], self._on_gradient)
        self.set_grad_dtypes(self._grad_dtypes)
