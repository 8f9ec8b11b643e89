"""Buffers through `to_empty`: values are kept, and a forward may not read what nobody has set.

A buffer without values is filled with a pattern, which any way of setting it destroys. The next
forward looks for that, once. A buffer that still has it may yet be filled, or never be read, so it
gets a class that sees its uses.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpc import _compat
from fsdpc._compat import dtensors
from fsdpc._compat.buffers import (
    Accesses,
    around_to_empty,
    buffer_table,
    in_a_module_call,
    pre_hook_table,
    tensors_in,
)
from fsdpc._compat.tensors import PLAIN
from fsdpc._units.model import linked_units

_NUMBER = -60672.0  # the same in every floating-point dtype of 16 bits or more, so casts keep it
_BYTE = 0xA5  # for the other dtypes. No operator stores it in a bool.
_EMPTIED = "_fsdpc_emptied"  # on a module, by a buffer's key: the meta tensor that it was
_TRAP = "_fsdpc_trap"
_DESCRIPTIONS = Tensor.device.__get__, Tensor.dtype.__get__  # type: ignore[attr-defined]
_COPIES = Tensor.to, Tensor.clone, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16
# For each module of a sharded model, the outermost sharded module around it.
_tops: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def adopt(top: nn.Module) -> None:
    """Follow the `to_empty` of a sharded module, of those in it, and of those around it."""
    _wrap_to_empty()
    modules = list(top.modules())
    _tops.update(dict.fromkeys(modules, weakref.ref(top)))
    if any(_EMPTIED in vars(module) for module in modules):
        _ask_for_check(top)


@functools.cache
def _wrap_to_empty() -> None:
    around_to_empty(_to_empty)


def _to_empty(module: nn.Module, empty: Any) -> Any:
    if not any(map(_tops.__contains__, modules := list(module.modules()))):
        return empty()
    before = [(layer, key, old) for layer in modules for key, old in buffer_table(layer).items()]
    result = empty()
    with torch.no_grad():
        changes = [_give_values(*each) for each in before]
    if any(changes):
        top = _tops[module]() if module in _tops else None
        _ask_for_check(module)
        if top is not None and top is not module:
            _ask_for_check(top)
    return result


def _give_values(layer: nn.Module, key: str, old: Tensor | None) -> bool:
    """Returns whether the buffer may have the pattern."""
    table = buffer_table(layer)
    if old is None or (new := table.get(key)) is None or new is old or new.is_meta:
        return False
    if not old.is_meta:
        table[key] = old.detach().to(new.device, copy=True)
    elif key == "num_batches_tracked" and _compat.has_running_stats(layer):
        new.zero_()  # a norm counts up from there, and seldom uses the count
    elif (local := _memory_of(new)) is not None:
        if _holds_numbers(local):
            local.fill_(_NUMBER)
        else:
            local.untyped_storage().fill_(_BYTE)  # type: ignore[attr-defined]
        vars(layer).setdefault(_EMPTIED, {})[key] = old
    return key in vars(layer).get(_EMPTIED, ())


def _memory_of(buffer: Any) -> Tensor | None:
    """None unless its values are there to be looked at."""
    local = dtensors.local_of(buffer) if isinstance(buffer, DTensor) else buffer
    is_plain = type(local) in PLAIN and local.layout is torch.strided and not local.is_meta
    return local if is_plain and local.numel() else None


def _holds_numbers(tensor: Tensor) -> bool:
    return tensor.itemsize > 1 and (tensor.is_floating_point() or tensor.is_complex())


def _is_unset(buffer: Any) -> bool:
    """The host waits for the answer."""
    if (local := _memory_of(buffer)) is None:
        return False
    if _holds_numbers(local):
        return bool((local == _NUMBER).all())
    dense = local if local.itemsize == 1 else local.contiguous().view(-1)
    return bool((dense.view(torch.uint8) == _BYTE).all())


# ---- The first forward


def _ask_for_check(module: nn.Module) -> bool:
    """Hook every module above an emptied buffer, since any of them may be called first."""
    below = [_ask_for_check(child) for child in module.children()]
    is_due = any(below) or _EMPTIED in vars(module)
    if is_due and check not in pre_hook_table(module).values():
        module.register_forward_pre_hook(check)
    return is_due


@_compat.hide_from_compiler
def check(module: nn.Module, *_: Any) -> None:
    """Set a trap on each buffer in the module that is still unset, and remove the hooks."""
    if check not in pre_hook_table(module).values():
        return
    unset, set_twins = [], {}
    for path, layer in module.named_modules():
        hooks, table = pre_hook_table(layer), buffer_table(layer)
        for number in [number for number, hook in hooks.items() if hook is check]:
            del hooks[number]
        for key, origin in vars(layer).pop(_EMPTIED, {}).items():
            if (buffer := table.get(key)) is None:
                continue
            _release([buffer])
            if _is_unset(buffer):
                unset.append((f"{path}.{key}" if path else key, layer, key, origin))
            else:
                set_twins[id(origin)] = origin, buffer
    for name, layer, key, origin in unset:
        table = buffer_table(layer)
        if id(origin) in set_twins:  # they were one tensor until `to_empty`
            table[key] = set_twins[id(origin)][1]
        else:
            vars(layer).setdefault(_EMPTIED, {})[key] = origin
            _arm(table[key], _Trap(f"{name} of {type(module).__name__}", None))


def unset_in(model: nn.Module) -> set[int]:
    """The ids of its buffers that have had no values since `to_empty`."""
    tables = ((buffer_table(layer), vars(layer).get(_EMPTIED, ())) for layer in model.modules())
    with _compat.quick_attributes():
        return {id(table[k]) for table, keys in tables for k in keys if _is_unset(table.get(k))}


def check_again(module: nn.Module) -> None:
    """After a cast or a move, which makes new tensors of those that had a trap."""
    if any(_EMPTIED in vars(layer) for layer in module.modules()):
        _ask_for_check(module)


# ---- Traps


class _Trap(NamedTuple):
    name: str
    buffer: Tensor | None  # if the tensor that has the trap is a view of it


@functools.cache
def _trapping(kind: type) -> type:
    members = {"__slots__": (), "__torch_function__": classmethod(_describe_or_use)}
    return type(f"Unset{kind.__name__}", (kind,), members)


def _arm(tensor: Tensor, trap: _Trap) -> None:
    if _TRAP not in vars(tensor):
        vars(tensor)[_TRAP] = trap
        tensor.__class__ = _trapping(type(tensor))


def _release(tensors: Iterable[Tensor]) -> list[tuple[Tensor, _Trap]]:
    found = []
    for tensor in tensors:
        if (trap := vars(tensor).pop(_TRAP, None)) is not None:
            tensor.__class__ = type(tensor).__bases__[0]
            found.append((tensor, trap))
    return found


def _describe_or_use(kind: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The compiler can trace this much, for a buffer that only marks a device or a dtype."""
    if func in _DESCRIPTIONS:
        with _compat.quick_attributes():
            return func(*args)
    return _use(kind, func, types, args, kwargs)


@_compat.hide_from_compiler
def _use(_: type, func: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Apart from the model's computation anything goes, such as saving the buffer."""
    tensors = list(tensors_in([args, kwargs]))
    bases = [trap.buffer for t in tensors if (trap := vars(t).get(_TRAP)) is not None]
    traps = _release([*tensors, *tensors_in(bases)])
    unset = {id(tensor): (tensor, trap.name) for tensor, trap in traps if trap.buffer is None}

    def behind(tensor: Tensor) -> list[tuple[Tensor, str]]:
        return [
            (buffer, name)
            for buffer, name in unset.values()
            if (local := _memory_of(buffer)) is not None and _compat.shares_storage(tensor, local)
        ]

    def access(tensor: Tensor, is_read: bool) -> None:
        for buffer, name in behind(tensor):
            if is_read and _is_unset(buffer):
                _refuse(name)
            del unset[id(buffer)]

    try:
        operands = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, Tensor)]
        trains = _compat.in_backward() or any(each.requires_grad for each in operands)
        if not unset or not (trains or in_a_module_call() or _leads()):
            return func(*args, **(kwargs or {}))
        is_copy = func in _COPIES and id(args[0]) in unset
        if is_copy and _is_unset(copy := func(*args, **(kwargs or {}))):  # it may yet be filled
            _arm(copy, _Trap(unset[id(args[0])][1], None))
            return copy
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):  # which are no operators
            access(args[0], True)
        with Accesses(access):
            result = func(*args, **(kwargs or {}))
        for view in tensors_in(result):
            traps += [(view, _Trap(name, buffer)) for buffer, name in behind(view)]
        return result
    finally:
        for tensor, trap in traps:
            if id(tensor if trap.buffer is None else trap.buffer) in unset:
                _arm(tensor, trap)


def _leads() -> list[Any]:
    """The outermost units that are in a forward."""
    return [unit for unit in linked_units if unit.model.lead is unit and unit.in_forward]


def _refuse(name: str) -> NoReturn:
    # Such a forward ends in a fence, so a rank whose buffer is set comes to a vote, and raises too.
    for unit in [unit for unit in _leads() if unit.encloses and not unit.is_suspended][:1]:
        with contextlib.suppress(RuntimeError):
            unit.buckets[0].comm.meet(name)
    raise RuntimeError(
        f"the buffer {name} has no values: it was on the meta device, and nothing has set it since "
        "to_empty(). Set it on every rank, or build its module outside the meta device"
    )
