"""Parameters of a tensor subclass with `fsdp_pre_all_gather` and `fsdp_post_all_gather`.

What such a parameter contributes to a gather is not its shard. So the bucket has two engines: one
gathers those contributions as they are, and the other reduces the parameters' gradients.

Subclasses count on each gathered contribution having a storage to itself, from offset 0. So the
engine's buffer lasts only until they have been copied out of it.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from fsdpc import _C, _compat
from fsdpc._comm.mesh import DataMesh
from fsdpc._compat import grad_dtypes
from fsdpc._compat.engine import NO_SPARES
from fsdpc._compat.fsdp2 import AllGatherInput
from fsdpc._compat.tensors import check_hooks, dtype_name, padded_chunk_shape, readable, strides_of
from fsdpc._params.bucket import Bucket, Options
from fsdpc._params.leaves import leaf
from fsdpc._params.storage import Layout, Memory

# Any dtype travels as the integer of its size.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_RELEASES = "fsdp_should_release_all_gather_outputs_after_post_all_gather"


class _Part(NamedTuple):
    """A rank's contribution, and the dimension along which the ranks' are joined."""

    tensor: torch.Tensor
    dim: int

    def joined_shape(self, world: int) -> torch.Size:
        return torch.Size(
            n * world if d == self.dim else n for d, n in enumerate(self.tensor.shape)
        )


class _Output(Memory):
    """Where the ranks' contributions arrive, joined."""

    has_moved = False  # to a new storage, so the subclass must build its tensors again

    def __init__(self, part: _Part, data: DataMesh) -> None:
        self.dim, self.dtype, self.part_shape = part.dim, part.tensor.dtype, part.tensor.shape
        self.shape = part.joined_shape(data.world)
        places = [(0, dtype_name(self.dtype))]
        layout = Layout(part.tensor.nbytes * data.world, places, [self.shape], [])
        super().__init__(layout, data.device)

    def _build_storage(self) -> None:
        super()._build_storage()
        self.has_moved = True

    def fitted(self, part: _Part) -> _Part | None:
        """A later contribution as it should travel here, or None if it needs another place.

        It may be the first one's bytes, or have fewer elements if it is joined on dimension 0.
        """
        tensor, count = part.tensor, self.part_shape.numel()
        if tensor.dtype is self.dtype:
            if part.dim == self.dim and tensor.shape == self.part_shape:
                return part
            row = math.prod(tensor.shape[1:])
            fits = tensor.numel() <= count and row and self.shape.numel() % row == 0
            return part if part.dim == self.dim == 0 and fits else None
        if tensor.dtype is torch.uint8 and 0 < tensor.numel() == count * self.dtype.itemsize:
            return _Part(tensor.view(-1).view(self.dtype).view(self.part_shape), self.dim)
        return None


class SubclassBucket(Bucket):
    def __init__(self, unit: _C.Unit, data: DataMesh, options: Options, transient: bool) -> None:
        super().__init__(unit, data, options, True)
        self.is_rebuilt = True
        self._neighbours = None  # a gather among them would lack the subclass's metadata
        self.core = self.new_core(None)
        self.core.transient = True
        self._specs: object = None
        self._leaves_for: Layout | None = None
        self._metadata: list[Any] = []
        self._outputs: list[list[_Output]] = []  # of each parameter
        self._inner: list[tuple[torch.Tensor, int]] = []  # the subclasses' own, and their bytes

    # ---- Before the gather

    @torch.inference_mode(False)
    @torch.no_grad()
    def _offer(self, starting: bool) -> None:
        shards, world = self.shards, self.data.world
        if self._leaves_for not in (None, shards.layout):
            self._start_afresh()
            starting = True
        if not starting and self.memory is not None:
            return
        asked = [
            self._ask(i, local.to(self.data.device)) for i, local in enumerate(shards.locals())
        ]
        self._metadata = [metadata for _, metadata in asked]
        specs, tensors = [], []
        for name, parts in zip(
            shards.names, self._place([parts for parts, _ in asked]), strict=True
        ):
            for j, part in enumerate(parts):
                tensors.append(part.tensor.view(_INTEGERS[part.tensor.itemsize]))
                label = f"{name} (part {j} of its fsdp_pre_all_gather)"
                shape, dtype = tuple(part.joined_shape(world)), dtype_name(tensors[-1].dtype)
                specs.append((label, shape, part.dim, dtype, None, False))
        if specs != self._specs or self.memory is None:
            self.reshard(False)
            nbytes, places = self.core.plan(tuple(specs))
            shapes = [torch.Size(spec[1]) for spec in specs]
            self.memory = Memory(Layout(nbytes, places, shapes, []), self.data.device)
            self._specs = specs
        self.core.adopt(tuple(tensors))

    def _start_afresh(self) -> None:
        self.reshard(False)
        self._leaves_for, self._outputs, self._inner = None, [], []

    def _place(self, offered: list[list[_Part]]) -> list[list[_Part]]:
        """Find each contribution an output: the old one if it fits, as autograd may hold that."""
        if [*map(len, offered)] == [*map(len, self._outputs)]:
            fitted = [
                [part for part in map(_Output.fitted, outputs, parts) if part is not None]
                for outputs, parts in zip(self._outputs, offered, strict=True)
            ]
            if [*map(len, fitted)] == [*map(len, offered)]:
                return fitted
        self._start_afresh()
        self._outputs = [[_Output(part, self.data) for part in parts] for parts in offered]
        return offered

    def _ask(self, index: int, local: Any) -> tuple[list[_Part], Any]:
        shards, arguments = self.shards, [self.data.shard_mesh]
        if check_hooks(local, shards.names[index]) > 1:
            shape, slot, policy = (
                shards.layout.shapes[index],
                shards.slots_of[index][0],
                self.policy,
            )
            if slot.dtype is not None:
                own: dict[str, Any] = {"param_dtype": slot.dtype, "param_dtype_override_fn": None}
                policy = dataclasses.replace(policy, **own)
            arguments += shape, strides_of(shape), slot.module(), policy  # type: ignore[arg-type]
        offered, metadata = local.fsdp_pre_all_gather(*arguments)
        return [self._part(index, local, each) for each in offered], metadata

    def _part(self, index: int, local: torch.Tensor, offered: Any) -> _Part:
        name, dim = self.shards.names[index], self.shards.shardings[index].dim
        is_record = isinstance(offered, AllGatherInput)
        tensor = (offered.tensor if is_record else offered).detach()
        tensor = torch.atleast_1d(readable(tensor, "what fsdp_pre_all_gather gave for", name))
        if is_record:
            if (
                not hasattr(offered.dim, "__index__")
                or not -tensor.ndim <= offered.dim < tensor.ndim
            ):
                raise ValueError(
                    f"an AllGatherInput of {name} has dim={offered.dim!r}, which is invalid for "
                    f"its shape {tuple(tensor.shape)}"
                )
            return _Part(tensor, int(offered.dim) % tensor.ndim)
        chunk = padded_chunk_shape(self.shards.layout.shapes[index], dim, self.data.world)
        if tensor.shape == local.shape != chunk:  # an uneven shard gets the rows that it lacks
            padded = tensor.new_zeros(chunk)
            padded.narrow(dim, 0, local.shape[dim]).copy_(tensor)
            return _Part(padded, dim)
        if dim and tensor.numel() == chunk.numel():
            return _Part(tensor.view(chunk), dim)
        if dim and tensor.shape[:dim] == chunk[:dim]:
            return _Part(tensor if tensor.ndim > dim else tensor.unsqueeze(-1), dim)
        are_bytes = tensor.dtype is torch.uint8 and self._leaves_for is not None
        if math.prod(chunk[:dim]) > 1 and self.data.world > 1 and tensor.numel() and not are_bytes:
            raise ValueError(
                f"{name} is sharded on dimension {dim}, so what its fsdp_pre_all_gather gives must "
                f"have the shard's shape {tuple(chunk)} up to that dimension, not "
                f"{tuple(tensor.shape)}; to join it on another one, wrap it in an AllGatherInput"
            )
        return _Part(tensor, 0)

    # ---- After the gather

    @torch.inference_mode(False)
    @torch.no_grad()
    def _complete(self) -> None:
        layout, memory = self.shards.layout, self.memory
        assert memory is not None
        outputs = [output for own in self._outputs for output in own]
        first = self._leaves_for is None or any(output.has_moved for output in outputs)
        if first:
            self.leaves, self._inner, self._leaves_for = [], [], None
        for tensor, nbytes in self._inner:
            if tensor.untyped_storage().nbytes() != nbytes:
                tensor.untyped_storage().resize_(nbytes)
        arrived = iter(zip(memory.layout.places, memory.views, strict=True))
        for i, local in enumerate(self.shards.locals()):
            results = []
            for output, ((offset, _), view) in zip(self._outputs[i], arrived, strict=False):
                output.allocate(NO_SPARES)
                output.has_moved = False
                output.flat[: view.nbytes] = memory.flat[offset : offset + view.nbytes]
                shape = output.shape if view.shape == output.shape else (-1, *view.shape[1:])
                results.append(output.views[0].view(shape))
            self._rebuild(i, local, tuple(results), first)
        self._leaves_for = layout
        if first:
            self._follow_shards()
        if not self._options.keep_storage:
            memory.free(self.spares, self.name)
        memory.copies = [output.flat for output in outputs if output.is_allocated]
        memory.copies += [tensor for tensor, _ in self._inner]

    def _rebuild(
        self, index: int, local: Any, results: tuple[torch.Tensor, ...], first: bool
    ) -> None:
        """Have the subclass make its gathered parameter or, after the `first` time, refill it."""
        layout, name, outputs = self.shards.layout, self.shards.names[index], self._outputs[index]
        arguments = results, self._metadata[index], getattr(torch, layout.places[index][1])
        if first:
            whole, inner = local.fsdp_post_all_gather(*arguments)
            dim = self.shards.shardings[index].dim
            whole = _unpadded(whole, layout.shapes[index], dim, self.data.world, name)
            self.leaves.append(leaf(whole, layout.parallel[index], self._on_gradient))
            for tensor in inner:
                if not any(_compat.shares_storage(tensor, output.flat) for output in outputs):
                    self._inner.append((tensor, tensor.untyped_storage().nbytes()))
        else:
            version = _compat.version(self.leaves[index])
            local.fsdp_post_all_gather(*arguments, out=self.leaves[index])
            _compat.set_version(self.leaves[index], version)
        if _releases_outputs(local, name) and not self._options.keep_storage:
            for output in outputs:
                output.free(NO_SPARES, self.name)

    def _set_grad_dtypes(self) -> None:
        """A subclass's own backward may read `grad_dtype` to choose the precision of its result."""
        for param, own in zip(self.leaves, self.shards.dtypes, strict=True):
            wanted = own.reduce if own.sharded is not None else None
            if param.is_floating_point() and param.grad_dtype is not wanted:
                grad_dtypes.choose(param, wanted)

    def free_storage(self) -> None:
        super().free_storage()
        for outputs in self._outputs:
            for output in outputs:
                output.free(NO_SPARES, self.name)
        for tensor, _ in self._inner:
            if tensor.untyped_storage().resizable():
                tensor.untyped_storage().resize_(0)

    # ---- Gradients

    def has_leaves(self) -> bool:
        return self._leaves_for == self.shards.layout

    def _readable(self, gradient: torch.Tensor, index: int) -> torch.Tensor:
        reduce = self.shards.dtypes[index].reduce
        gradient = self.shards.shardings[index].local_gradient(gradient, reduce)
        if type(gradient) is not torch.Tensor:
            plain = torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device)
            plain.copy_(gradient.detach())
            gradient = plain
        return super()._readable(gradient, index)


def _releases_outputs(local: torch.Tensor, name: str) -> bool:
    """Whether the gathered parameter does without the outputs that it was made from."""
    answer = getattr(local, _RELEASES, bool)()
    if not isinstance(answer, bool):
        raise TypeError(f"the {_RELEASES} of {name} must return a bool, not {answer!r}")
    return answer


def _unpadded(
    whole: torch.Tensor, shape: torch.Size, dim: int, world: int, name: str
) -> torch.Tensor:
    if whole.shape == shape:
        return whole
    if dim and shape[dim] % world and whole.numel() != shape.numel():  # padding inside each row
        others = [size[:dim] + size[dim + 1 :] for size in (whole.shape, shape)]
        if whole.ndim == len(shape) and others[0] == others[1] and whole.shape[dim] > shape[dim]:
            return whole.narrow(dim, 0, shape[dim])
    elif whole.numel() >= shape.numel():
        return whole.as_strided(shape, strides_of(shape))  # which subclasses have for FSDP2's sake
    raise ValueError(
        f"fsdp_post_all_gather gave the shape {tuple(whole.shape)} for {name}, "
        f"which is {tuple(shape)}"
    )
