"""The names of `torch.distributed.fsdp.experimental`, also on a torch that lacks that module."""

from collections.abc import Callable

import torch

from fsdpc._compat.fsdp2 import AllGatherInput
from fsdpc._compat.tensors import padded_chunk_shape

__all__ = [
    "AllGatherInput",
    "all_gather_output_fn_with_native_copy",
    "reduce_scatter_input_fn_with_native_copy",
]


def reduce_scatter_input_fn_with_native_copy(
    unsharded_grads: list[torch.Tensor], *, shard_dims: list[int], world_size: int
) -> Callable[[torch.Tensor], None]:
    """A function that fills a flat buffer with each rank's padded shards, one rank after another.

    The engine does the same in one launch, so `set_reduce_scatter_input_fn` uses that in its place.
    Call it from a function of your own.

    Example::

        def clamped(gradients, **layout):
            gradients[:] = [gradient.clamp(-1, 1) for gradient in gradients]
            return reduce_scatter_input_fn_with_native_copy(gradients, **layout)

        model.set_reduce_scatter_input_fn(clamped)
    """

    def copy_in(output: torch.Tensor) -> None:
        rows, start = output.zero_().view(world_size, output.numel() // world_size), 0
        for gradient, dim in zip(unsharded_grads, shard_dims, strict=True):
            shape = padded_chunk_shape(gradient.shape, dim, world_size)
            for row, shard in zip(rows, gradient.chunk(world_size, dim), strict=False):
                place = row[start : start + shape.numel()].view(shape)
                place.narrow(dim, 0, shard.shape[dim]).copy_(shard)
            start += shape.numel()

    return copy_in


def all_gather_output_fn_with_native_copy(
    all_gather_output: torch.Tensor,
    outputs: list[torch.Tensor],
    *,
    split_sizes: list[int],
    outer_sizes: list[int],
    world_size: int,
) -> None:
    """Copy a gathered buffer, which has one rank's parts after another's, into whole tensors.

    Each rank's part of `outputs[i]` has `split_sizes[i]` of the buffer's elements, in
    `outer_sizes[i]` slices. An output with no room for a slice's padding does not get it.

    Example::

        all_gather_output_fn_with_native_copy(
            buffer, [weight], split_sizes=[weight.numel() // 2], outer_sizes=[1], world_size=2
        )
    """
    parts = all_gather_output.view(world_size, sum(split_sizes)).split(split_sizes, dim=1)
    for output, part, outer in zip(outputs, parts, outer_sizes, strict=True):
        if part.numel():
            target = output.view(-1).view(part.dtype).view(outer, -1)
            joined = part.unflatten(1, (outer, -1)).transpose(0, 1).flatten(1)
            width = min(target.shape[1], joined.shape[1])
            target[:, :width] = joined[:, :width]
