"""Handing a unit's reduced gradients to its shards, with no Python call for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fsdpc._compat import quick_attributes


def deliver(shards: Sequence[DTensor], reduced: Sequence[tuple[int, Any]]) -> None:
    """Make each DLPack capsule that shard's `.grad`, then run the hooks of all that are named."""
    # DTensor's __init__ does nothing, and costs more than its __new__.
    wrap, take = DTensor.__new__, torch._C._from_dlpack
    hooked = []
    with quick_attributes():
        for index, capsule in reduced:
            shard = shards[index]
            if capsule is not None:
                shard.grad = wrap(DTensor, take(capsule), shard._spec, requires_grad=False)
            if shard._post_accumulate_grad_hooks:
                hooked.append(shard)
    for shard in hooked:
        for hook in list(shard._post_accumulate_grad_hooks.values()):
            hook(shard)
