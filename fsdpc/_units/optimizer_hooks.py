"""What must happen around every optimizer's step, every clipping and every `zero_grad`."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fsdpc import _compat
from fsdpc._comm.across import combined
from fsdpc._compat import clipping, optimizers, overrides
from fsdpc._compat.adam import step_adam_locally
from fsdpc._compat.dtensors import local_of
from fsdpc._params.bucket import Bucket, bucket_of
from fsdpc._params.leaves import Leaf, slot_of_leaf
from fsdpc._params.sharding import check_own_part
from fsdpc._params.slots import Slot, has_fresh_gradient, holders_of, owner_of, successor_of
from fsdpc._units.model import Model, model_of, unsettled
from fsdpc._units.unit import Unit

_ELEMENTWISE = torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD
_has_copy = operator.attrgetter("has_copy")
_stepped: weakref.WeakKeyDictionary[
    torch.optim.Optimizer, tuple[list[int], list[weakref.ref[Unit]]]
]
_stepped = weakref.WeakKeyDictionary()
whole_buckets: list[Bucket] = []  # those inside `fsdpc.gathered`


@functools.cache
def register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    step_adam_locally(lambda param: owner_of(param) is not None)
    clipping.before_clipping(_before_clipping)
    optimizers.around_unscaling(_unscale)
    optimizers.around_zero_grad(_zero_optimizer, _zero_module)
    optimizers.before_loading(_check_state)


def _slot_behind(param: torch.Tensor) -> Slot | None:
    """That of a gathered parameter, whether a unit's own or one inside `gathered`."""
    if type(param) is not nn.Parameter or not weakref.getweakrefcount(param):
        return slot_of_leaf(param)
    slot = successor_of(param)
    return slot if slot is not None and slot.table.get(slot.key) is param else None


def shards_behind(params: list[torch.Tensor]) -> list[torch.Tensor]:
    """The same, but with shards in place of gathered parameters, of which two may share one."""
    if not any(slots := [*map(_slot_behind, params)]):
        return params
    shards = [p if slot is None else slot.shard for p, slot in zip(params, slots, strict=True)]
    return list({id(shard): shard for shard in shards}.values())


def params_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


def _units_holding(params: Iterable[torch.Tensor]) -> dict[Unit, None]:
    """In the parameters' order, which is the same on every rank."""
    buckets = dict.fromkeys(bucket_of(slot) for slot in holders_of(dict.fromkeys(map(id, params))))
    return dict.fromkeys(filter(None, (bucket.unit() for bucket in buckets if bucket is not None)))


def steps_shards(optimizer: torch.optim.Optimizer) -> bool:
    return bool(_units_holding(params_of(optimizer)))


def settle_gradients(params: Iterable[torch.Tensor], what: str) -> None:
    """Give the shards all their gradients. Collective, if some have yet to be synced.

    Only of these shards' own models: another may be in a backward on another thread.
    """
    if unsettled and not _compat.in_backward():
        models: dict[Model, set[Unit]] = {}
        for unit in _units_holding(params):
            (model := model_of(unit)).discard_failed_backward()
            model.refuse_while_finalizing(unit, what)
            models.setdefault(model, set()).add(unit)
        for model, units in models.items():
            model.sync(units)


@_compat.hide_from_compiler
def _before_clipping(params: Any) -> Any:
    listed = shards_behind([params] if isinstance(params, torch.Tensor) else list(params))
    settle_gradients(listed, "clipping")
    return listed or params


@_compat.hide_from_compiler
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    _settle_for_step(optimizer)
    if not (
        type(optimizer) in _ELEMENTWISE or isinstance(optimizer, optimizers.ScalesItsGradients)
    ):
        _watch_state(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or not steps_shards(optimizer):
        return None

    def settling() -> Any:
        loss = closure()
        _settle_for_step(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], settling, *args[2:]), kwargs
    return args, kwargs | {"closure": settling}


@_compat.hide_from_compiler
def _settle_for_step(optimizer: torch.optim.Optimizer) -> None:
    params = list(params_of(optimizer))
    # One that was displaced has a weak reference.
    if any(map(weakref.getweakrefcount, params)) or not {DTensor}.issuperset(map(type, params)):
        params = _take_shards(optimizer)
        settle_gradients(params, "an optimizer step")
        _refuse_displaced_parameters(params)
    else:
        settle_gradients(params, "an optimizer step")


def _take_shards(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """An optimizer that was given a gathered parameter trains its shard."""
    named: dict[int, Any] = {}  # by shard: the one entry that stays
    for param in params_of(optimizer):
        if (slot := slot_of_leaf(param)) is not None:
            if optimizer.state.get(param):
                raise RuntimeError(
                    f"the optimizer holds the gathered copy of {slot.name}, with state of its "
                    "own; build it from model.parameters() after reshard()"
                )
            named.setdefault(id(slot.shard), param)
    for group in optimizer.param_groups if named else ():
        # A list of "all the others" has the shard too, since that is another object.
        shards = [p if (slot := slot_of_leaf(p)) is None else slot.shard for p in group["params"]]
        pairs = zip(group["params"], shards, strict=True)
        group["params"][:] = [shard for p, shard in pairs if named.get(id(shard), p) is p]
    return list(params_of(optimizer))


def _refuse_displaced_parameters(params: list[torch.Tensor]) -> None:
    """A parameter that is no longer in the model gets no gradient, and a step would skip it."""
    held = set(map(id, params))
    for param in filter(weakref.getweakrefcount, params):
        if param.requires_grad and param.is_leaf and not has_fresh_gradient(param):
            slot = successor_of(param)
            if slot is not None and slot.shard.grad is not None and id(slot.shard) not in held:
                raise RuntimeError(
                    f"the optimizer holds a parameter that is no longer the model's {slot.name}, "
                    "so it would not train it. Build the optimizer after fully_shard and after any "
                    "load_state_dict(assign=True), and not inside fsdpc.gathered"
                )


def _units_of(optimizer: torch.optim.Optimizer) -> list[Unit]:
    """Looking them up takes a call for each parameter, so that is done only after a change."""
    key = [Slot.changes, *map(id, params_of(optimizer))]
    known = _stepped.get(optimizer)
    if known is None or known[0] != key:
        known = _stepped[optimizer] = (
            key,
            [*map(weakref.ref, _units_holding(params_of(optimizer)))],
        )
    return list(filter(None, map(weakref.ref.__call__, known[1])))


@_compat.hide_from_compiler
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimizer may write through raw memory, which nothing else would show."""
    units = _units_of(optimizer)
    for unit in units:
        unit.steps += 1
    stale = list(filter(_has_copy, units))
    if _compat.in_backward():  # from a hook on another of a unit's parameters, or its last use
        stale = [unit for unit in stale if not unit.in_backward]
    else:
        for model in {unit.model for unit in stale if unit.model.lead is not None}:
            model.forget_calls()
    for unit in stale:
        unit.reshard()


def _unscale(optimizer: torch.optim.Optimizer, unscale: Any) -> Any:
    """A scaler finds an overflow on one rank's rows, and every rank must skip the step."""
    params = list(params_of(optimizer))
    is_ours = isinstance(optimizer, optimizers.ScalesItsGradients)
    if not (is_ours or any(owner_of(param) or type(param) is Leaf for param in params)):
        return unscale()
    params = _take_shards(optimizer)
    settle_gradients(params, "unscaling")
    with _compat.quick_attributes():
        verdicts = unscale()
    flags = optimizers.locals_of(list(verdicts.values()))
    if flags:  # on every rank or on none, as sharded gradients are
        mine = sum(flag.to(flags[0].device, torch.float64) for flag in flags)
        common = combined(torch.as_tensor(mine).reshape(1), params, torch.amax)
        for flag in flags:
            flag.copy_(common.reshape(flag.shape))
    return verdicts


def _drop_unsynced(params: Iterable[torch.Tensor]) -> None:
    for slot in holders_of(dict.fromkeys(map(id, shards_behind(list(params))))):
        if (bucket := bucket_of(slot)) is not None:
            bucket.drop_unsynced(slot)


@_compat.hide_from_compiler
def _zero_optimizer(optimizer: torch.optim.Optimizer, zero: Any) -> None:
    params = list(params_of(optimizer))
    if unsettled:
        _drop_unsynced(params)
    if params and owner_of(params[0]) and {DTensor}.issuperset(map(type, params)):
        with _compat.quick_attributes():
            return zero()  # type: ignore[no-any-return]
    if Leaf in map(type, params):
        _take_shards(optimizer)
    return zero()  # type: ignore[no-any-return]


@_compat.hide_from_compiler
def _zero_module(module: nn.Module, zero: Any) -> None:
    if unsettled:
        _drop_unsynced(module.parameters())
    with contextlib.ExitStack() as stack:
        for bucket in list(whole_buckets):  # whose stand-ins have no gradients
            stack.enter_context(bucket.shards.in_place_of_stand_ins())
        zero()


def _check_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    numbers = (number for group in saved.get("param_groups", ()) for number in group["params"])
    for param, number in zip(params_of(optimizer), numbers, strict=False):
        if (slot := owner_of(param)) is not None:
            for key, value in saved.get("state", {}).get(number, {}).items():
                check_own_part(value, slot.shard, f"the {key} of {slot.name}")


def _watch_state(optimizer: torch.optim.Optimizer) -> None:
    """Loaded state has no watch, and `item()` of its norm would give only this rank's part."""
    for param, state in optimizer.state.items():
        if isinstance(param, DTensor) and (slot := owner_of(param)) and isinstance(state, dict):
            for value in state.values():
                if type(value) is DTensor and type(local_of(value)) is torch.Tensor:
                    vars(value).setdefault(overrides.KEY, slot.watch)
