"""`copy.deepcopy` of a sharded model: an independent model, sharded in the same way."""

import contextlib
import copy
import dataclasses
import itertools
from typing import Any

import torch
from torch import nn

from fsdpc._compat import dtensors, grad_dtypes, overrides
from fsdpc._params.bucket import bucket_of
from fsdpc._params.slots import Slot, owner_of, slots_of
from fsdpc._params.watch import watched
from fsdpc._units import buffers
from fsdpc._units.model import link
from fsdpc._units.roots import roots_beside
from fsdpc._units.tree import units_in
from fsdpc._units.unit import Unit


def copy_module(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    # Hooks and states refer to their units, so each has an empty stand-in until its modules exist.
    units = [unit for unit in units_in(module) if id(unit) not in memo]
    memo.update((id(unit), Unit.__new__(Unit)) for unit in units)
    for unit in units:
        unit.model.discard_failed_backward()
    # A tie may have moved a parameter of these modules to a unit that is not being copied.
    strays = [
        (slot, bucket)
        for layer in (module.modules() if units else ())
        for slot in slots_of(layer)
        if (bucket := bucket_of(slot)) is not None and id(bucket.unit()) not in memo
    ]
    buckets = [bucket for unit in units for bucket in unit.buckets] + [
        bucket for _, bucket in strays
    ]
    if any(unit.is_suspended for unit in units):
        raise RuntimeError("inside fsdpc.gathered, copy the model's state_dict() and not the model")
    with contextlib.ExitStack() as stack:
        for bucket in dict.fromkeys(buckets):
            stack.enter_context(bucket.front.aside())
            bucket.shards.rebind()
        extra = [slot for slot, _ in strays]
        for slot in itertools.chain(extra, *(unit.slots() for unit in units)):
            slot.keep_grad_dtype(slot.shard)
            if id(slot.shard) not in memo:
                memo[id(slot.shard)] = _copy_shard(slot.shard, memo)
        twin = memo[id(module)] = object.__new__(type(module))
        state = getattr(module, "__getstate__", lambda: vars(module))()
        twin.__setstate__(copy.deepcopy(state, memo))
        for unit in reversed(units):
            _copy_unit(unit, extra if unit is units[0] else [], memo)
        for unit in units:
            for name in ("forward_prefetch", "backward_prefetch"):
                targets = [memo.get(id(target)) for target in getattr(unit, name)]
                setattr(memo[id(unit)], name, tuple(filter(None, targets)))
    buffers.adopt(twin)
    return twin


@torch.inference_mode(False)
@torch.no_grad()
def _copy_shard(shard: Any, memo: dict[int, Any]) -> nn.Parameter:
    twin = dtensors.wrap_like(shard, dtensors.local_of(shard).clone())
    twin = nn.Parameter(twin, shard.requires_grad)  # type: ignore[assignment]
    if grad_dtypes.is_chosen(shard):
        twin.grad_dtype = shard.grad_dtype
    attributes = {key: value for key, value in vars(shard).items() if key != overrides.KEY}
    vars(twin).update(copy.deepcopy(attributes, memo))
    return twin  # type: ignore[return-value]


def _copy_unit(unit: Unit, extra: list[Slot], memo: dict[int, Any]) -> None:
    modules = [copy.deepcopy(module, memo) for module in unit.modules()]
    slots = []
    for old in (*unit.slots(), *extra):
        holder = copy.deepcopy(old.module(), memo)
        if holder is None:  # the layer was replaced after sharding
            continue
        slot = watched(Slot(old.name, holder, old.key, old.sharding, old.dtype))
        slot.shard = memo[id(old.shard)]
        slot.is_borrowed = old.is_borrowed and owner_of(slot.shard) is not None
        slots.append(slot)
    twin: Unit = memo[id(unit)]
    twin.__init__(modules, slots, unit.data, dataclasses.replace(unit.options))  # type: ignore[misc]
    roots_beside(twin).add(twin, is_copy=True)
    for slot in slots:
        slot.take_over(slot.shard)
    copies = memo.setdefault(id(copy_module), set())
    copies.add(twin)
    if all(other in copies for module in modules for other in units_in(module)):
        link(twin)
