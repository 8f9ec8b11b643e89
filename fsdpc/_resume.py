"""Distributed checkpoints of an optimizer that has state for only some of its parameters.

An optimizer makes a parameter's state at its first gradient. Torch's `get_state_dict` and
`set_state_dict` expect state for just those that require one, and make it by a step of their own.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from fsdpc import _compat
from fsdpc._compat import resuming
from fsdpc._compat.optimizers import locals_of
from fsdpc._units.optimizer_hooks import params_of, settle_gradients, steps_shards

# For each optimizer whose state has been asked for: its parameters' positions, by saved name.
_named: weakref.WeakKeyDictionary[Optimizer, dict[str, int]] = weakref.WeakKeyDictionary()
_may_be_new: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()


@functools.cache
def register_hooks() -> None:
    resuming.around_making_state(_make_state)
    resuming.before_getting_state(_note_names)
    resuming.before_planning_a_load(_fit_to_checkpoint)
    resuming.around_setting_state(_set_state)


def _names_in(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    held = set(map(id, params_of(optimizer)))
    return {name: p for name, p in resuming.saved_names(model).items() if id(p) in held}


def _note_names(model: nn.Module, optimizer: Optimizer) -> None:
    if steps_shards(optimizer):
        places = {id(param): i for i, param in enumerate(params_of(optimizer))}
        _named[optimizer] = {name: places[id(p)] for name, p in _names_in(model, optimizer).items()}


# ---- State before the first step


def _make_state(optimizer: Optimizer, make: Callable[[], None]) -> None:
    """The step that makes the state must not count, or a save would change the job."""
    if optimizer.state or not steps_shards(optimizer):
        return make()
    groups, params = optimizer.param_groups, list(params_of(optimizer))
    if isinstance(optimizer, torch.optim.SGD) and not any(g["momentum"] for g in groups):
        return None
    settle_gradients(params, "saving or loading the optimizer")
    grads, settings = [param.grad for param in params], [dict(group) for group in groups]
    try:
        for param in params:
            param.grad = None
        for group in groups:
            # A counter that is a tensor would be stepped in place.
            group.update({k: v.clone() for k, v in group.items() if isinstance(v, Tensor)})
            if "weight_decay" in group:
                group["weight_decay"] = 0 * group["weight_decay"]
        make()
    finally:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        for group, before in zip(groups, settings, strict=True):
            group.update({"step": 0} if isinstance(group.get("step"), int) else {}, **before)
    for group in groups:
        for param in group["params"]:
            _rewind(optimizer, optimizer.state.get(param, {}), group)
    _start_undampened(optimizer)
    return None


def _rewind(optimizer: Optimizer, state: dict[str, Any], group: dict[str, Any]) -> None:
    """Zero gradients have left the averages at zero. These entries have moved all the same."""
    starts: dict[str, Any] = {"step": 0}
    if isinstance(optimizer, torch.optim.NAdam):
        starts["mu_product"] = 1
    elif isinstance(optimizer, torch.optim.Rprop):
        starts["step_size"] = group["lr"]
    elif isinstance(optimizer, torch.optim.ASGD):
        starts |= {"eta": group["lr"], "mu": 1, "ax": 0}
    for key in filter(state.__contains__, starts):
        if isinstance(state[key], Tensor):
            locals_of([state[key]])[0].fill_(starts[key])
        else:
            state[key] = starts[key]


def _start_undampened(optimizer: Optimizer) -> None:
    """SGD does not dampen a first gradient, and knows that by having no momentum at all."""
    groups = optimizer.param_groups
    if isinstance(optimizer, torch.optim.SGD) and any(group["dampening"] for group in groups):
        if optimizer not in _may_be_new:
            optimizer.register_step_pre_hook(_forget_zero_momenta)
        _may_be_new[optimizer] = True


@_compat.hide_from_compiler
def _forget_zero_momenta(optimizer: Optimizer, *_: Any) -> None:
    if _may_be_new[optimizer]:
        _may_be_new[optimizer] = False
        momenta = [value for state in optimizer.state.values() for value in state.values()]
        if not any(local.any() for local in locals_of(momenta) if local is not None):
            optimizer.state.clear()


# ---- Reading a checkpoint


def _fit_to_checkpoint(
    destination: Any, stored: dict[str, Any], is_partial: bool
) -> list[Callable[[], Any]]:
    """Make each optimizer's state in `destination` cover the parameters that have it in `stored`.

    A checkpoint with no state at all, or with a part of a parameter's, is left to be refused.
    Returns what is to be done to the optimizers if it is not.
    """
    changes: list[Callable[[], Any]] = []
    for optimizer, places in list(_named.items()):
        params = list(params_of(optimizer))
        named = {name: params[i] for name, i in places.items() if i < len(params)}
        for prefix, node in list(_mappings(destination, "")):
            is_nested = isinstance(node.get("state"), MutableMapping) and "param_groups" in node
            entries = _entries_by_name(dict(_leaves(node)) if is_nested else node, "", named)
            if any(optimizer.state.values()):
                is_own = _shares_state(optimizer, entries)
            else:  # its parameters are all frozen, or torch took empty entries for state
                is_own = not entries and named.keys() <= _listed_in(node)
            if not is_own or not any(key.startswith(f"{prefix}state.") for key in stored):
                continue
            saved = _entries_by_name(stored, prefix, named)
            for name in () if is_partial else entries.keys() - saved.keys():
                # For those who load in place.
                changes.append(functools.partial(optimizer.state.pop, named[name], None))
                if is_nested:
                    del node["state"][name]
                for key in () if is_nested else entries[name]:
                    del node[f"state.{name}.{key}"]
            for name in filter(lambda name: name not in entries, saved):
                room = {key: _room_for(entry, named[name]) for key, entry in saved[name].items()}
                if is_nested:
                    node["state"][name] = room
                else:
                    node.update({f"state.{name}.{key}": value for key, value in room.items()})
    return changes


def _shares_state(optimizer: Optimizer, entries: dict[str, dict[str, Any]]) -> bool:
    live = {id(value) for state in optimizer.state.values() for value in state.values()}
    values = itertools.chain.from_iterable(map(dict.values, entries.values()))
    return any(isinstance(value, Tensor) and id(value) in live for value in values)


def _listed_in(saved: Mapping[Any, Any]) -> set[Any]:
    """The names in the parameter groups of an optimizer's state dict, nested or flattened."""
    if isinstance(groups := saved.get("param_groups"), list):
        return {name for group in groups for name in group.get("params", ())}
    keys = (key for key in map(str, saved) if key.startswith("param_groups."))
    return {key.removeprefix("param_groups.").rpartition(".")[0] for key in keys}


def _mappings(value: Any, prefix: str) -> Iterator[tuple[str, MutableMapping[Any, Any]]]:
    """Each with the start of its entries' keys in a checkpoint."""
    if isinstance(value, MutableMapping):
        yield prefix, value
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _mappings(item, f"{prefix}{key}.")


def _leaves(nested: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, state in nested["state"].items():
        for key, value in state.items() if isinstance(state, Mapping) else ():
            yield f"state.{name}.{key}", value


def _entries_by_name(
    flat: Mapping[Any, Any], prefix: str, names: Container[str]
) -> dict[str, dict[str, Any]]:
    """Sorts out the keys of the form `{prefix}state.{name}.{key}`. Both parts may have dots."""
    found: dict[str, dict[str, Any]] = {}
    start = f"{prefix}state."
    for full, value in flat.items():
        if isinstance(full, str) and full.startswith(start):
            name = rest = full.removeprefix(start)
            while name and name not in names:
                name = name.rpartition(".")[0]
            if name:
                found.setdefault(name, {})[rest[len(name) + 1 :]] = value
    return found


def _room_for(entry: Any, param: Tensor) -> Tensor | None:
    """What is no tensor is replaced when it is read."""
    if not hasattr(entry, "size"):
        return None
    if entry.size == param.shape and param.ndim:
        return torch.empty_like(param.detach(), dtype=entry.properties.dtype)
    return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")


# ---- Giving the state to the optimizer


def _set_state(
    model: nn.Module, optimizer: Optimizer, saved: Any, options: Any, load: Callable[[], None]
) -> None:
    """Torch goes by `requires_grad`, so for a while that says which parameters have state."""
    if not steps_shards(optimizer):
        return load()
    named = _names_in(model, optimizer)
    contents = [_listed_in(saved or {}), _with_state(saved or {})]  # other ranks may pass None
    if options.broadcast_from_rank0:
        dist.broadcast_object_list(contents, src=0)
    listed, stateful = contents
    if not stateful:  # it has no state at all, which is for torch to judge
        listed = set()
    verdicts = [(param, name in stateful) for name, param in named.items() if name in listed]
    with contextlib.ExitStack() as stack:
        for param, has_state in verdicts:
            if param.requires_grad != has_state:
                stack.callback(_require_grad, param, not has_state)
                _require_grad(param, has_state)
        before = dict(optimizer.state)
        differs = any(bool(before.get(param)) != has_state for param, has_state in verdicts)
        if differs and (options.full_state_dict or "state" not in saved):
            optimizer.state.clear()  # torch makes it afresh, as the layout of what it loads
        try:
            load()
        except BaseException:
            optimizer.state.clear()
            optimizer.state.update(before)
            raise
    return _start_undampened(optimizer)


def _with_state(saved: Mapping[Any, Any]) -> set[Any]:
    if "state" in saved:
        return {name for name, state in saved["state"].items() if state}
    return set(_entries_by_name(saved, "", _listed_in(saved)))


def _require_grad(param: Tensor, requires_grad: bool) -> None:
    with _compat.quick_attributes():
        param.requires_grad = requires_grad
