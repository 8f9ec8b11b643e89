"""Making the ranks that hold copies of a parameter start from the same values: the first one's."""

import hashlib
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from fsdpc._ranks import Ranks
from fsdpc._values import bits

if TYPE_CHECKING:
    from fsdpc._group import Group


def unify(group: "Group", training: bool) -> bool:
    """Collective. Returns whether that is done. One replica may evaluate without the others."""
    if not group.doubts or (group.doubts == {"replicas"} and not training):
        return not group.doubts
    with group.front.aside():
        group.refresh()
    shards = group.shards
    if shards.misplaced:
        return False
    pairs = [
        (name, local)
        for name, local in zip(shards.names, shards.locals(), strict=True)
        if type(local) is torch.Tensor
    ]
    if "scalars" in group.doubts:
        _broadcast([pair for pair in pairs if pair[1].ndim == 0], group.ranks, group)
        group.doubts.remove("scalars")
    if training and group.replicas is not None:
        _broadcast(pairs, group.replicas, group)
        group.doubts.remove("replicas")
    return not group.doubts


@torch.no_grad()
def _broadcast(pairs: list[tuple[str, torch.Tensor]], ranks: Ranks, group: "Group") -> None:
    if not pairs or ranks.world == 1 or ranks.peers.is_fake:
        return
    group.connect()
    ranks.connect()  # the group may have left these to a custom collective
    ranks.meet(f"{group.name}: giving every rank the same {pairs[0][0]}")
    layout = hashlib.sha256(repr([(t.shape, t.dtype) for _, t in pairs]).encode()).hexdigest()
    if len(set(ranks.peers.exchange_text(layout))) > 1:
        return  # the engine will name the difference
    for _, local in pairs:
        if local.numel():
            values = local.to(ranks.device).contiguous()
            dist.broadcast(bits(values), group=ranks.peers.group, group_src=0)
            if values is not local:
                local.copy_(values)
        increment_version(local)
