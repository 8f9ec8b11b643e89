"""Hooks on every optimizer's step, since version counters miss most optimizers' writes."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fsdpc import _compat
from fsdpc._compat.adam import step_adam_locally
from fsdpc._slots import Slot, has_fresh_gradient, holders_of, owner_of, successor_of

if TYPE_CHECKING:
    from fsdpc._model import Model

_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


def watch(model: "Model") -> None:
    _register_hooks()
    _models.add(model)


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_settle_backwards)
    register_optimizer_step_pre_hook(_refuse_displaced_parameters)
    register_optimizer_step_post_hook(_drop_stale_copies)
    step_adam_locally(lambda param: owner_of(param) is not None)


def _live_units() -> list[Any]:
    return [unit for model in list(_models) for unit in model.units if unit.model is model]


def _slots_of_gathered() -> dict[int, Slot]:
    """By id, where each gathered parameter belongs, also one that has been resharded since."""
    found = {}
    for group in (group for unit in _live_units() for group in unit.groups):
        shards = group.shards
        for params in group.leaves if group.has_leaves() else (), shards.stand_ins or ():
            for param, slots in zip(params, shards.slots_of, strict=False):
                found[id(param)] = slots[0]
    return found


def shards_behind(params: list[torch.Tensor]) -> list[torch.Tensor]:
    """The same, but with shards in place of gathered parameters, of which two may share one."""
    slots = _slots_of_gathered()
    if slots.keys().isdisjoint(map(id, params)):
        return params
    shards = [slots[id(param)].shard if id(param) in slots else param for param in params]
    return list({id(shard): shard for shard in shards}.values())


def _params_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _units_holding(params: Iterable[torch.Tensor]) -> set[Any]:
    groups = {slot.group() for slot in holders_of(set(map(id, params)))}
    return {group.unit() for group in groups if group is not None} - {None}


def settle_gradients(params: Iterable[torch.Tensor], what: str) -> None:
    """Only of these shards' own models: another may be in a backward on another thread."""
    if not _compat.in_backward() and any(model.is_unsettled() for model in list(_models)):
        for unit in _units_holding(params):
            unit.model.discard_failed_backward()
            unit.model.refuse_while_finalizing(unit, what)


@_compat.hide_from_compiler
def _settle_backwards(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    settle_gradients(_params_of(optimizer), "an optimizer step")


@_compat.hide_from_compiler
def _refuse_displaced_parameters(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A parameter that is no longer in the model gets no gradient, and a step would skip it."""
    params = list(_params_of(optimizer))
    # One that was displaced has a weak reference, and a gathered one is a plain Parameter.
    if not any(map(weakref.getweakrefcount, params)) and nn.Parameter not in map(type, params):
        return
    idle = [p for p in params if p.requires_grad and p.is_leaf and not has_fresh_gradient(p)]
    if not idle:
        return
    leaves = _slots_of_gathered() if nn.Parameter in map(type, idle) else {}
    held = {id(param) for param in params}
    for param in idle:
        slot = successor_of(param) or leaves.get(id(param))
        if slot is not None and slot.shard.grad is not None and id(slot.shard) not in held:
            raise RuntimeError(
                f"the optimizer holds a parameter that is no longer the model's {slot.name}, so it "
                "would not train it. Build the optimizer after fully_shard and after any "
                "load_state_dict(assign=True), and not while the module is unsharded"
            )


@_compat.hide_from_compiler
def _drop_stale_copies(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    # Usually nothing is gathered. Asking every unit shows that sooner, unless few were stepped.
    few = count < sum(len(model.units) for model in _models)
    if not few and not any(unit.has_copy() for unit in _live_units()):
        return
    stale = [unit for unit in _units_holding(_params_of(optimizer)) if unit.has_copy()]
    if _compat.in_backward():  # from a hook on another of a unit's parameters, or its last use
        stale = [unit for unit in stale if not unit.in_backward()]
    else:
        for model in {unit.model for unit in stale}:
            model.forget_calls()
    for unit in stale:
        unit.reshard()
