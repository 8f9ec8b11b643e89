"""`summary`: what sharding has made of a model, worked out from its plans alone."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpc import _C, _table
from fsdpc._compat import dtensors
from fsdpc._params.bucket import Bucket
from fsdpc._units.tree import sharded_units
from fsdpc._units.unit import Unit


@dataclass(frozen=True)
class UnitSummary:
    """Counts are of elements. Bytes are those of the rank with the largest shards."""

    name: str
    parameters: int
    trainable: int
    padding: int  # what the ranks would hold beyond `parameters` if all shards were the largest
    master_dtypes: tuple[torch.dtype, ...]
    compute_dtypes: tuple[torch.dtype, ...]
    reduce_dtypes: tuple[torch.dtype, ...]
    transport: str  # until the ranks have met, the one that they are expected to choose
    shard_bytes: int
    gradient_bytes: int  # of the shards' gradients
    gathered_bytes: int
    grad_dtypes: tuple[torch.dtype, ...] = ()  # of the shards' gradients


@dataclass(frozen=True)
class Summary:
    """Bytes are per rank. Activations, and torch's and NCCL's own memory, are not counted."""

    units: tuple[UnitSummary, ...]
    shard_bytes: int
    gradient_bytes: int
    optimizer_bytes: int  # AdamW's two moments
    unsharded_bytes: int  # buffers and ignored parameters, with their gradients and moments
    working_bytes: int  # the most that gathered copies, whole gradients and staging take at once
    expected_bytes: int  # all of these

    def __str__(self) -> str:
        header = "Unit Master Compute Reduce Transport Parameters Trainable Padding Shard Gathered"
        rows = [header.split()]
        for unit in self.units:
            kinds = unit.master_dtypes, unit.compute_dtypes, unit.reduce_dtypes
            counts = (f"{n:,}" for n in (unit.parameters, unit.trainable, unit.padding))
            sizes = map(_table.size, (unit.shard_bytes, unit.gathered_bytes))
            rows.append([unit.name, *map(_table.dtypes, kinds), unit.transport, *counts, *sizes])
        parts = {
            "shards": self.shard_bytes,
            "gradients": self.gradient_bytes,
            "AdamW": self.optimizer_bytes,
            "unsharded": self.unsharded_bytes,
            "working": self.working_bytes,
        }
        return (
            f"{_table.table(rows, labels=5)}\n\n"
            f"Expected per rank, without activations: {_table.size(self.expected_bytes)}\n"
            f"({', '.join(f'{name} {_table.size(nbytes)}' for name, nbytes in parts.items())})"
        )


def summary(model: nn.Module) -> Summary:
    """Describe a sharded model's units, and the memory that training it should take on each rank.

    It does not communicate, so one rank may call it, and the model may be on the meta device.
    Print the result, or read its fields; `dataclasses.asdict` turns it into dictionaries.

    Example::

        if dist.get_rank() == 0:
            print(fsdpc.summary(model))
    """
    units = sharded_units(model, "summary")
    for unit in units:
        for bucket in unit.buckets:
            if bucket.face == _C.SHARDS:
                bucket.refresh()
    rows = tuple(map(_describe, units))
    shards, gradients = sum(r.shard_bytes for r in rows), sum(r.gradient_bytes for r in rows)
    moments = 2 * sum(map(_trainable_bytes, (bucket for unit in units for bucket in unit.buckets)))
    parts = shards, gradients, moments, _unsharded_bytes(model, units), _working_bytes(units)
    return Summary(rows, *parts, sum(parts))


def _describe(unit: Unit) -> UnitSummary:
    parameters = trainable = padding = shard_bytes = gradient_bytes = 0
    master, compute, reduce, grad = [], [], [], []
    for bucket in unit.buckets:
        shards = bucket.shards
        for i, (reduce_dtype, largest, _) in enumerate(bucket.reducer.params):
            param, count = shards.params[i], shards.layout.shapes[i].numel()
            parameters += count
            padding += largest * bucket.data.world - count
            shard_bytes += largest * param.itemsize
            master.append(param.dtype)
            compute.append(getattr(torch, shards.layout.places[i][1]))
            if shards.trainable[i]:
                trainable += count
                grad.append(shards.dtypes[i].sharded or compute[-1])
                gradient_bytes += largest * grad[-1].itemsize
                reduce.append(getattr(torch, reduce_dtype))
    return UnitSummary(
        unit.name,
        parameters,
        trainable,
        padding,
        _distinct(master),
        _distinct(compute),
        _distinct(reduce),
        "+".join(dict.fromkeys(name for bucket in unit.buckets for name in bucket.transports())),
        shard_bytes,
        gradient_bytes,
        sum(bucket.shards.layout.nbytes for bucket in unit.buckets),
        _distinct(grad),
    )


def _trainable_bytes(bucket: Bucket) -> int:
    rows = zip(bucket.shards.params, bucket.shards.trainable, bucket.reducer.params, strict=True)
    return sum(largest * param.itemsize for param, trainable, (_, largest, _) in rows if trainable)


def _distinct(dtypes: Iterable[torch.dtype]) -> tuple[torch.dtype, ...]:
    return tuple(dict.fromkeys(dtypes))


def _unsharded_bytes(model: nn.Module, units: list[Unit]) -> int:
    ours = {id(p) for u in units for g in u.buckets for p in (*g.shards.params, *g.leaves)}
    ours |= {id(p) for u in units for g in u.buckets for p in g.shards.stand_ins or ()}
    return sum(
        _bytes_of(t) * (1 + 3 * t.requires_grad)
        for t in itertools.chain(model.parameters(), model.buffers())
        if id(t) not in ours
    )


def _bytes_of(tensor: torch.Tensor) -> int:
    if isinstance(tensor, DTensor):
        return dtensors.local_of(tensor).nbytes
    if nn.parameter.is_lazy(tensor):
        return 0
    if tensor.layout is torch.strided:
        return tensor.nbytes
    entries = tensor.detach().to_sparse_coo().coalesce()
    return entries.indices().nbytes + entries.values().nbytes


def _working_bytes(units: list[Unit]) -> int:
    """The root is in backward throughout, and of the others one at a time."""
    lasting = passing = 0
    for unit in units:
        gathered = sum(bucket.shards.layout.nbytes for bucket in unit.buckets)
        gradients, staging = map(sum, zip(*map(_backward_bytes, unit.buckets), strict=True))
        stays = unit.is_root or unit.stays_gathered or unit.options.keep_storage
        lasting += stays * gathered + unit.is_root * gradients
        in_use = (not stays) * gathered + (not unit.is_root) * gradients
        passing = max(passing, in_use + staging)
    return lasting + passing


def _backward_bytes(bucket: Bucket) -> tuple[int, int]:
    """A bucket's whole gradients, and the buffers of a prefetched gather and an open reduction."""
    layout = bucket.shards.layout
    gradients, staging = 0, layout.nbytes
    for i, (reduce_dtype, _, _) in enumerate(bucket.reducer.params):
        count = layout.shapes[i].numel() * bucket.shards.trainable[i]
        arriving = bucket.shards.dtypes[i].gathered or getattr(torch, layout.places[i][1])
        gradients += count * arriving.itemsize
        staging += count * getattr(torch, reduce_dtype).itemsize
    return gradients, 0 if bucket.transports()[0] in ("shm", "none") else staging
