"""Hooks that keep `state_dict` and `load_state_dict` on the shards.

They are plain functions that look the module up, so a copy of a layer carries nothing of its unit.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from fsdpc._slots import slots_of

_HOOKED = "_fsdpc_has_state_dict_hooks"


def register_hooks(module: nn.Module) -> None:
    if not vars(module).get(_HOOKED):
        vars(module)[_HOOKED] = True
        module.register_state_dict_pre_hook(_reshard)
        module.register_load_state_dict_pre_hook(_before_load)
        module.register_load_state_dict_post_hook(_after_load)


def _reshard(module: nn.Module, *_: Any) -> None:
    for slot in slots_of(module):
        if (group := slot.group()) is None:
            continue
        if (unit := group.unit()) is not None:
            unit.model.discard_failed_backward()
        if group.core.gathered or group.core.gathering:
            group.reshard()


def _before_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Drop the gathered copy, note the ties, and take this rank's rows of any whole tensor."""
    _reshard(module)
    for slot in slots_of(module):
        held, value = slot.table.get(slot.key), state.get(prefix + slot.key)
        if not isinstance(held, DTensor):
            continue
        slot.keep_grad_dtype(held)
        group = slot.group()
        tied = group.shards.ties.get(slot, ()) if group is not None else ()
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
        if slot.has_grad_dtype and isinstance(held := slot.table.get(slot.key), DTensor):
            slot.keep_grad_dtype(held)
