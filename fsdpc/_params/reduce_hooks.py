"""The user's part in a reduction: a function that packs its input, and a hook on its result."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fsdpc._compat.tensors import padded_chunk_shape
from fsdpc._params.shards import Shards

InputFunction = Callable[..., Callable[[torch.Tensor], None]]


class Packer:
    """Passes a bucket's gradients through the user's function, which packs them as FSDP2 does.

    That function must see the sum of the microbatches, so this keeps the unsynced ones.
    """

    def __init__(self) -> None:
        self._unsynced: dict[int, torch.Tensor] = {}

    def forget(self) -> None:
        self._unsynced.clear()

    def forget_one(self, index: int) -> None:
        self._unsynced.pop(index, None)

    @torch.no_grad()
    def apply(
        self,
        function: InputFunction | None,
        gradients: tuple[torch.Tensor | None, ...],
        shards: Shards,
        sync: bool,
    ) -> tuple[torch.Tensor | None, ...]:
        """The gradients that the engine should take."""
        totals, self._unsynced = self._unsynced, {}
        keeps = function is not None and not sync
        for i, gradient in enumerate(gradients):
            if gradient is not None and i in totals:
                totals[i] += gradient.to(totals[i].dtype)
            elif gradient is not None:
                totals[i] = gradient.to(shards.dtypes[i].reduce, copy=True) if keeps else gradient
        if keeps:
            self._unsynced, totals = totals, {}
        elif function is not None and (cut := [i for i in sorted(totals) if totals[i].ndim]):
            totals.update(zip(cut, _repacked(function, cut, totals, shards), strict=True))
        return tuple(map(totals.get, range(len(gradients))))


def _repacked(
    function: InputFunction, indices: list[int], totals: dict[int, torch.Tensor], shards: Shards
) -> Iterator[torch.Tensor]:
    """The whole gradients that the function's buffer stands for. Its row r has rank r's shards."""
    data = shards.shardings[0].data
    dims = [shards.shardings[i].dim for i in indices]
    shapes = [totals[i].shape for i in indices]
    chunks = [padded_chunk_shape(s, dim, data.world) for s, dim in zip(shapes, dims, strict=True)]
    sizes = [chunk.numel() for chunk in chunks]
    copy_in = function([totals[i] for i in indices], shard_dims=list(dims), world_size=data.world)
    dtype = functools.reduce(torch.promote_types, [shards.dtypes[i].reduce for i in indices])
    rows = torch.zeros((data.world, sum(sizes)), dtype=dtype, device=data.device)
    copy_in(rows.view(-1))
    parts = rows.split(sizes, dim=1)
    for i, dim, shape, chunk, part in zip(indices, dims, shapes, chunks, parts, strict=True):
        whole = torch.cat([row.view(chunk) for row in part], dim).narrow(dim, 0, shape[dim])
        yield (whole if shards.dtypes[i].reduce.is_complex else whole.real).contiguous()


@dataclass(frozen=True)
class ResultHook:
    function: Callable[[torch.Tensor], None]
    stream: Any

    @torch.no_grad()
    def apply(self, results: dict[int, torch.Tensor], shards: Shards) -> dict[int, torch.Tensor]:
        """Show the hook one flat tensor, and return what it leaves there.

        The hook may sum it with other ranks', so its size never depends on which gradients exist:
        each trainable parameter has a whole chunk, of zeros if need be.
        """
        indices = [i for i, trainable in enumerate(shards.trainable) if trainable or i in results]
        locals_, data = shards.locals(), shards.shardings[0].data
        sizes, dtype = [], torch.bool
        for i in indices:
            shape, dim = shards.layout.shapes[i], shards.shardings[i].dim
            sizes.append(padded_chunk_shape(shape, dim, data.world).numel())
            dtype = torch.promote_types(dtype, shards.dtypes[i].reduce)
        flat = torch.zeros(sum(sizes), dtype=dtype, device=data.device)
        places = {
            i: piece[: locals_[i].numel()].view(locals_[i].shape)
            for i, piece in zip(indices, flat.split(sizes), strict=True)
        }
        for i, result in results.items():
            places[i].copy_(result)
        with self._on_stream(data.device):
            self.function(flat)
        return {i: place if locals_[i].is_complex() else place.real for i, place in places.items()}

    @contextlib.contextmanager
    def _on_stream(self, device: torch.device) -> Iterator[None]:
        streams = torch.get_device_module(device)
        current = streams.current_stream()
        stream = self.stream or current
        stream.wait_stream(current)
        with streams.stream(stream):
            yield
        current.wait_stream(stream)
