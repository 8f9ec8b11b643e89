"""Making the ranks that hold copies of a parameter start from the same values: the first one's."""

import hashlib

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from fsdpc import _compat
from fsdpc._comm.comm import Comm
from fsdpc._params.bucket import Bucket
from fsdpc._params.wholes import bits


def must_unify(bucket: Bucket, training: bool) -> bool:
    """Whether `unify` would communicate, if the shards are in place."""
    if not bucket.doubts or _was_unified(bucket):
        return False
    if training and "replicas" in bucket.doubts:
        return True
    has_scalars = any(local.ndim == 0 for local in bucket.shards.locals())
    return has_scalars and "scalars" in bucket.doubts and bucket.comm.world > 1


def _state_of(bucket: Bucket) -> tuple[int, list[int]]:
    return bucket.unit().steps, [*map(_compat.version, bucket.shards.locals())]


def _was_unified(bucket: Bucket) -> bool:
    """Ahead of its use. Until it trains, a write to a local tensor may still be initialising it."""
    if bucket.unified_ahead is None:
        return False
    (steps, versions), now = bucket.unified_ahead, _state_of(bucket)
    return steps != now[0] or versions == now[1]


def unify(bucket: Bucket, training: bool, ahead: bool = False) -> bool:
    """Collective. Returns whether that is done. One replica may evaluate without the others."""
    if _was_unified(bucket):
        bucket.doubts.clear()
    bucket.unified_ahead = None
    if not bucket.doubts or (bucket.doubts == {"replicas"} and not training):
        return not bucket.doubts
    with bucket.front.aside():
        bucket.refresh()
    shards = bucket.shards
    if shards.misplaced:
        return False
    pairs = [
        (name, local)
        for name, local in zip(shards.names, shards.locals(), strict=True)
        if type(local) is torch.Tensor
    ]
    if "scalars" in bucket.doubts:
        _broadcast([pair for pair in pairs if pair[1].ndim == 0], bucket.comm, bucket)
        bucket.doubts.remove("scalars")
    if training and bucket.replicas is not None:
        _broadcast(pairs, bucket.replicas, bucket)
        bucket.doubts.remove("replicas")
    if ahead and not bucket.doubts:
        bucket.doubt()
        bucket.unified_ahead = _state_of(bucket)
    return not bucket.doubts


@torch.no_grad()
def _broadcast(pairs: list[tuple[str, torch.Tensor]], comm: Comm, bucket: Bucket) -> None:
    if not pairs or comm.world == 1 or comm.peers.is_fake:
        return
    bucket.connect()
    comm.connect()  # the bucket may have left these to a custom collective
    comm.meet(f"{bucket.name}: giving every rank the same {pairs[0][0]}")
    layout = hashlib.sha256(repr([(t.shape, t.dtype) for _, t in pairs]).encode()).hexdigest()
    if len(set(comm.peers.exchange_text(layout))) > 1:
        return  # the engine will name the difference
    for _, local in pairs:
        if local.numel():
            values = local.to(comm.device).contiguous()
            dist.broadcast(bits(values), group=comm.peers.group, group_src=0)
            if values is not local:
                local.copy_(values)
        increment_version(local)
