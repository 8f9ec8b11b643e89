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


class Spares:
    """Freed gathered memory, kept for the next unit: fresh pages cost more than filling them."""

    def __init__(self, recycle: bool) -> None:
        self._recycle = recycle and _compat.move_memory is not None
        self._full: list[torch.UntypedStorage] = []  # at most two, the newest last
        self._empty: list[torch.UntypedStorage] = []  # making one costs more than all else here

    def allocate(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        full = self._full
        if full and nbytes <= full[-1].nbytes():
            spare = full.pop()
        elif full and nbytes <= full[0].nbytes():
            spare = full.pop(0)
        else:
            full.clear()  # they would only add to the peak
            storage.resize_(nbytes)
            return
        _compat.move_memory(spare, storage)
        self._empty.append(spare)

    def free(self, storage: torch.UntypedStorage) -> None:
        if not self._recycle:
            storage.resize_(0)
            return
        spare = self._empty.pop() if self._empty else torch.UntypedStorage(0, device=storage.device)
        _compat.move_memory(storage, spare)
        if len(self._full) == 2:
            del self._full[0]
        self._full.append(spare)

    def clear(self) -> None:
        self._full.clear()


class Memory:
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
            return empty.set_(self._storage, offset // dtype.itemsize, shape, strides_of(shape))

        nbytes, places, shapes, _ = self.layout
        self._storage = torch.UntypedStorage(nbytes, device=self._device)
        self.is_allocated = True
        self.flat = view(torch.uint8, 0, torch.Size([nbytes]))
        self.copies = [self.flat]  # a view of each storage that resharding frees
        self.views = [
            view(getattr(torch, dtype), offset, shape)
            for (offset, dtype), shape in zip(places, shapes, strict=True)
        ]

    def allocate(self, spares: Spares) -> None:
        if not self.is_allocated:
            if _compat.CAN_GUARD:
                _compat.allow_access(self._storage)
            spares.allocate(self._storage, self.layout.nbytes)
            self.is_allocated = True

    def free(self, spares: Spares, unit: str) -> None:
        if not self.is_allocated or self.layout.nbytes == 0:
            return
        if not self._storage.resizable():  # .numpy() has pinned it: leave it to its holders
            self._build_storage()
            self.rebind()
        self.is_allocated = False  # first, since Ctrl-C may come at any point
        spares.free(self._storage)
        if _compat.CAN_GUARD:
            _compat.forbid_access(
                self._storage,
                f"a gathered parameter of {unit} was used after it was resharded. If a backward "
                "bypasses that unit's outputs, shard it with reshard_after_forward=False; "
                "otherwise clone the tensor that you keep",
            )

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
        if _C.same_memory(self.params, self.views):
            return
        for i, (param, view) in enumerate(zip(self.params, self.views, strict=True)):
            if not isinstance(param, DTensor):
                if not param.is_set_to(view):
                    point(param, view)
            elif param.dtype is not view.dtype or not dtensors.local_of(param).is_set_to(view):
                self.params[i] = leaf(view, self.layout.parallel[i], self._on_gradient)
        self.set_grad_dtypes(self._grad_dtypes)
