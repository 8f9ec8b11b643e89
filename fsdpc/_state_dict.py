"""Hooks that keep `state_dict` and `load_state_dict` on the shards.

They are plain functions that look the module up, so a copy of a layer carries nothing of its unit.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from fsdpc import _compat
from fsdpc._compat import checkpoints, overrides
from fsdpc._params.bucket import Bucket, bucket_of
from fsdpc._params.leaves import slot_of_leaf
from fsdpc._params.sharding import check_own_part
from fsdpc._params.slots import owner_of, slots_of

_HOOKED = "_fsdpc_has_state_dict_hooks"


def register_hooks(module: nn.Module) -> None:
    if not vars(module).get(_HOOKED):
        vars(module)[_HOOKED] = True
        module.register_state_dict_pre_hook(_reshard)
        module.register_state_dict_post_hook(_after_saving)
        module.register_load_state_dict_pre_hook(_before_load)
        module.register_load_state_dict_post_hook(_after_load)


def _is_at_work(bucket: Bucket) -> bool:
    """As when a forward, a hook or a signal's handler asks for the state."""
    if _compat.in_backward() or bucket.core.busy:
        return True
    lead = None if (unit := bucket.unit()) is None else unit.model.lead
    return lead is not None and lead.in_forward


def _drop_copies(module: nn.Module) -> list[Bucket]:
    """A load must leave no stale copy. Returns the module's buckets that are not at work."""
    buckets = dict.fromkeys(bucket_of(slot) for slot in slots_of(module))
    idle = [bucket for bucket in buckets if bucket is not None and not _is_at_work(bucket)]
    for bucket in idle:
        if (unit := bucket.unit()) is not None:
            unit.model.discard_failed_backward()
        if bucket.core.gathered or bucket.core.gathering:
            bucket.reshard(False)
    return idle


def _reshard(module: nn.Module, *_: Any) -> None:
    """The state must be the shards, in the memory where they will stay."""
    checkpoints.save_one_ranks_buffers()
    idle = _drop_copies(module)
    for slot in slots_of(module):
        if (
            (bucket := bucket_of(slot)) in idle
            and bucket is not None
            and bucket.shards.has_moved(slot)
        ):
            bucket.refresh()


def _after_saving(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for slot in slots_of(module):
        held, key = slot.table.get(slot.key), prefix + slot.key
        if key in state and held is not None and (owner := slot_of_leaf(held)) is not None:
            state[key] = owner.shard if state[key] is held else owner.shard.detach()


def _before_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Drop the gathered copy, note the ties, and take this rank's rows of any whole tensor."""
    _drop_copies(module)
    for slot in slots_of(module):
        held, value = slot.table.get(slot.key), state.get(prefix + slot.key)
        if not isinstance(held, DTensor):
            continue
        check_own_part(value, held, prefix + slot.key)
        slot.keep_grad_dtype(held)
        if (bucket := bucket_of(slot)) is not None and value is not None:
            bucket.doubt()
            if (unit := bucket.unit()) is not None:
                unit.undone = unit.steps
        tied = bucket.shards.ties.get(slot, ()) if bucket is not None else ()
        slot.tied_at_load = [other for other in tied if other.table.get(other.key) is held]
        if type(value) in (torch.Tensor, nn.Parameter) and value.shape == held.shape:  # type: ignore[union-attr]
            state[prefix + slot.key] = distribute_tensor(
                value.detach(),  # type: ignore[union-attr]
                held.device_mesh,
                held.placements,
                src_data_rank=None,
            )


def _after_load(module: nn.Module, *_: Any) -> None:
    """`assign=True` gives each slot a parameter of its own; tied ones take the last."""
    for slot in slots_of(module):
        tied, slot.tied_at_load = slot.tied_at_load, []
        for other in tied:
            other.put(slot.table[slot.key])
        if isinstance(held := slot.table.get(slot.key), DTensor):
            if slot.has_grad_dtype:
                slot.keep_grad_dtype(held)
            if held is not slot.shard and owner_of(held) is None and slot.sharding.describes(held):
                vars(held)[overrides.KEY] = slot.watch
