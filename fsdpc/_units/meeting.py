"""What all ranks do for a model before its first forward, since a unit may run on some only."""

import struct
from collections.abc import Callable, Iterable, Sequence

import torch

from fsdpc import _C
from fsdpc._comm.comm import Comm
from fsdpc._params.bucket import Bucket
from fsdpc._params.replicas import must_unify, unify
from fsdpc._units.roots import identity_of
from fsdpc._units.unit import Unit


def meet(units: Sequence[Unit], everyone: Callable[[], Iterable[Unit]]) -> bool:
    """Collective. Connects a model, and gives replicas one set of values. Returns if that is done.

    `everyone` gives the units of all models. Ranks may be here for different ones, or never again
    together, so they do the same for any that all of them have on this mesh.
    """
    first, training = units[0].buckets[0], torch.is_grad_enabled()
    buckets = [bucket for unit in units if not unit.is_suspended for bucket in unit.buckets]
    for bucket in buckets:
        if bucket.comm is first.comm:
            bucket.connect()

    def is_due(bucket: Bucket) -> bool:
        is_beside = bucket.comm is first.comm and bucket.replicas is first.replicas
        return is_beside and must_unify(bucket, training)

    if any(map(is_due, buckets)):
        due: dict[bytes, Sequence[Unit]] = {
            identity_of(unit.model.units[0]): unit.model.units
            for unit in everyone()
            if not unit.is_suspended and any(map(is_due, unit.buckets))
        }
        for key in _on_all_ranks(set(due), first.all_comms()[: 1 + training], first.name):
            for unit in due[key]:
                for bucket in filter(is_due, () if unit.is_suspended else unit.buckets):
                    unify(bucket, training, ahead=due[key] is not units)
    done = [unify(bucket, training) for bucket in buckets]
    return all(done) and not any(unit.is_suspended for unit in units)


def _on_all_ranks(keys: set[bytes], comms: list[Comm], name: str) -> list[bytes]:
    """Collective. The keys are of one size."""
    size = len(next(iter(keys)))
    for comm in comms:
        if comm.world > 1:
            comm.connect()
            comm.meet(f"{name}: giving replicas and scalars the same values")
            counts = comm.peers.exchange(_C.SETUP_LANE, struct.pack("I", len(keys)), True)
            room = size * max(1, *struct.unpack(f"{comm.world}I", counts))
            every = comm.peers.exchange(_C.SETUP_LANE, b"".join(keys).ljust(room, b"\0"), True)
            for start in range(0, len(every), room):
                keys &= {every[i : i + size] for i in range(start, start + room, size)}
    return sorted(keys)
