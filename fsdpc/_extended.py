"""Parameters of a tensor subclass with `fsdp_pre_all_gather` and `fsdp_post_all_gather`.

What such a parameter contributes to a gather is not its shard. So the group has two engines: one
gathers those contributions as they are, and the other reduces the parameters' gradients.
"""

import inspect
from typing import Any

import torch

from fsdpc import _compat
from fsdpc._gathered import Layout, Memory, OnGradient, leaf
from fsdpc._group import Group, Options
from fsdpc._mesh import DataMesh
from fsdpc._tensors import dtype_name, readable, strides_of

# Any dtype travels as the integer of its size.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class ExtendedGroup(Group):
    def __init__(self, data: DataMesh, options: Options, on_gradient: OnGradient) -> None:
        super().__init__(data, options, True, on_gradient)
        self._neighbours = None  # a gather among them would lack the subclass's metadata
        self.core = self.new_core(None)
        self.core.transient = True
        self._specs: object = None
        self._leaves_for: Layout | None = None
        # For each parameter: the subclass's metadata, and its contributions' dtypes.
        self._offers: list[tuple[Any, list[torch.dtype]]] = []
        self._inner: list[tuple[torch.UntypedStorage, int]] = []

    @torch.inference_mode(False)
    @torch.no_grad()
    def _offer(self, starting: bool) -> Memory:
        shards = self.shards
        if self._leaves_for not in (None, shards.layout):
            self.reshard()
            self._leaves_for, starting = None, True
        if not starting and self.memory is not None:
            return self.memory
        specs, parts, self._offers = [], [], []
        for i, local in enumerate(shards.locals()):
            offered, metadata = self._ask(i, local.to(self.data.device))
            offered = [self._padded(i, local, part) for part in offered]
            self._offers.append((metadata, [part.dtype for part in offered]))
            for j, part in enumerate(offered):
                dim = shards.shardings[i].dim
                part = part.view(local.shape) if dim else torch.atleast_1d(part)
                parts.append(part.view(_INTEGERS[part.itemsize]))
                shape = [n * self.data.world if d == dim else n for d, n in enumerate(part.shape)]
                name = f"{shards.names[i]} (part {j} of its fsdp_pre_all_gather)"
                specs.append((name, tuple(shape), dim, dtype_name(parts[-1].dtype), None, False))
        if specs != self._specs or self.memory is None:
            self.reshard()
            nbytes, places = self.core.plan(tuple(specs))
            shapes = [torch.Size(spec[1]) for spec in specs]
            self.memory = _Outputs(Layout(nbytes, places, shapes, []), self.data.device)
            self._specs, self._leaves_for = specs, None
        self.core.adopt(tuple(parts))
        return self.memory

    def _padded(self, index: int, local: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        """A contribution that has the shape of an uneven shard gets the rows that it lacks."""
        name, dim = self.shards.names[index], self.shards.shardings[index].dim
        part = readable(part.detach(), "what fsdp_pre_all_gather gave for", name)
        if dim and part.numel() != local.numel():
            raise ValueError(
                f"{name} is sharded on dimension {dim}, so what its fsdp_pre_all_gather gives must "
                f"have the shard's shape {tuple(local.shape)}, not {tuple(part.shape)}"
            )
        if dim or not local.ndim or part.shape != local.shape:
            return part
        rows = -(-self.shards.layout.shapes[index][0] // self.data.world)
        if rows == len(part):
            return part
        padded = part.new_zeros((rows, *part.shape[1:]))
        padded[: len(part)] = part
        return padded

    def _ask(self, index: int, local: Any) -> Any:
        mesh = self.data.shard_mesh
        if len(inspect.signature(local.fsdp_pre_all_gather).parameters) == 1:
            return local.fsdp_pre_all_gather(mesh)
        shape, module = self.shards.layout.shapes[index], self.shards.slots_of[index][0].module()
        return local.fsdp_pre_all_gather(
            mesh, shape, strides_of(shape), module, self._options.policy
        )

    @torch.inference_mode(False)
    @torch.no_grad()
    def _complete(self, memory: Memory, purpose: int, fresh: bool) -> None:
        assert isinstance(memory, _Outputs)
        if not fresh:
            return
        layout, views = self.shards.layout, iter(memory.views)
        first = self._leaves_for is None or memory.has_moved
        if first:
            self.leaves, self._inner, memory.has_moved = [], [], False
        for storage, nbytes in self._inner:
            if storage.nbytes() != nbytes:
                storage.resize_(nbytes)
        for i, local in enumerate(self.shards.locals()):
            metadata, dtypes = self._offers[i]
            outputs = tuple(next(views).view(dtype) for dtype in dtypes)
            arguments = outputs, metadata, getattr(torch, layout.places[i][1])
            finish = local.fsdp_post_all_gather  # type: ignore[attr-defined]
            if not first:
                version = _compat.version(self.leaves[i])
                finish(*arguments, out=self.leaves[i])
                _compat.set_version(self.leaves[i], version)
                continue
            whole, inner = finish(*arguments)
            whole = _unpadded(whole, layout.shapes[i], self.shards.names[i])
            self.leaves.append(leaf(whole, layout.parallel[i], self._on_gradient))
            for tensor in inner:
                if not _compat.shares_storage(tensor, memory.flat):
                    storage = tensor.untyped_storage()
                    self._inner.append((storage, storage.nbytes()))
        self._leaves_for = layout

    def reshard(self, until_backward: bool = False) -> None:
        super().reshard(until_backward)
        for storage, _ in self._inner:
            if storage.resizable():
                storage.resize_(0)

    def has_leaves(self) -> bool:
        return self._leaves_for == self.shards.layout

    def _readable(self, gradient: torch.Tensor, index: int) -> torch.Tensor:
        gradient = self.shards.shardings[index].local_gradient(gradient)
        if type(gradient) is not torch.Tensor:
            plain = torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device)
            plain.copy_(gradient.detach())
            gradient = plain
        return super()._readable(gradient, index)


def _unpadded(whole: torch.Tensor, shape: torch.Size, name: str) -> torch.Tensor:
    if whole.shape == shape:
        return whole
    if whole.numel() < shape.numel():
        raise ValueError(
            f"fsdp_post_all_gather gave the shape {tuple(whole.shape)} for {name}, "
            f"which is {tuple(shape)}"
        )
    return whole.as_strided(shape, strides_of(shape))  # which subclasses have for FSDP2's sake


class _Outputs(Memory):
    has_moved = False  # to a new storage, so the subclass must build its tensors again

    def _build_storage(self) -> None:
        super()._build_storage()
        self.has_moved = True
