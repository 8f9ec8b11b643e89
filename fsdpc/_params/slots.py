"""The places where modules hold sharded parameters, and what has been held there before."""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from fsdpc import _C, _compat
from fsdpc._compat import grad_dtypes, overrides
from fsdpc._compat.tensors import dtype_name
from fsdpc._params.sharding import Sharding

UNIT = "_fsdpc_unit"  # on a module that `fully_shard` was applied to


class _Holders(set[weakref.ref["Slot"]]):
    """The slots that hold one shard, or once did. Those that still do keep this alive."""


class Slot:
    """One module's attribute that holds a sharded parameter. A tied parameter has several."""

    shard: DTensor  # as last seen there
    watch: Any  # its shard's `__torch_function__`, and that of its gathered parameter while lent
    loan: Any
    bucket: "weakref.ref[_C.Member]"
    index: int  # of its shard, in that bucket
    changes = 0  # how often any slot has had another shard or bucket

    def __init__(
        self, name: str, module: nn.Module, key: str, sharding: Sharding, dtype: torch.dtype | None
    ) -> None:
        self.name, self.sharding, self.dtype = name, sharding, dtype
        self.table, self.key = _compat.parameter_table(module), key
        # Weak, or a module that keeps one of its outputs would live as long as that graph.
        self.module = weakref.ref(module)
        self.is_norm = _compat.has_running_stats(module)
        # Some modules, such as nn.LSTM, keep lists of their parameters up to date in __setattr__.
        self.is_watched = type(module).__setattr__ is not nn.Module.__setattr__
        self.tied_at_load: list[Slot] = []
        self.has_shard = True  # as last seen; otherwise it holds something frozen and whole
        self.is_borrowed = False  # its shard lies in another unit's flat buffer
        self._grad_dtype: tuple[torch.dtype | None] | None = None  # as the user last chose it

    def present(self) -> torch.Tensor:
        """The shard, unless another tensor has been put in the table behind a lent parameter."""
        held, module = self.table.get(self.key), self.module()
        is_hidden = module is not None and self.key in vars(module)
        if is_hidden and held is not None and held is not vars(module)[self.key]:
            return held  # type: ignore[no-any-return]
        return self.shard

    def put(self, param: torch.Tensor) -> None:
        if self.is_watched and (module := self.module()) is not None:
            setattr(module, self.key, param)
        else:
            self.table[self.key] = param

    def compute_dtype(self) -> str | None:
        """What overrides the policy. A norm's kernel wants the dtype of its running statistics."""
        stats = getattr(self.module(), "running_mean", None) if self.is_norm else None
        dtype = self.dtype or (None if stats is None else stats.dtype)
        return None if dtype is None else dtype_name(dtype)

    def keep_grad_dtype(self, param: torch.Tensor) -> None:
        """Note the `grad_dtype` that was chosen for a parameter here, or else give it the last one.

        Torch drops it whenever it rebuilds a DTensor parameter, as `.to()` and a load may.
        """
        if grad_dtypes.is_chosen(param):
            self._grad_dtype = (param.grad_dtype,)
        elif self._grad_dtype is not None:
            grad_dtypes.choose(param, *self._grad_dtype)

    @property
    def has_grad_dtype(self) -> bool:
        return self._grad_dtype is not None

    def take_over(self, original: torch.Tensor) -> None:
        """Put the shard in the place of the parameter that it was cut from."""
        self.keep_grad_dtype(self.shard)
        self.put(self.shard)
        _slots_by_module.setdefault(self.module(), weakref.WeakKeyDictionary())[self] = None
        self.rebind(self.shard, original)

    def rebind(self, shard: DTensor, before: torch.Tensor) -> None:
        self.shard = shard
        Slot.changes += 1
        _successors.pop(shard, None)  # torch's `.to()` refuses a tensor with a weak reference
        self._fellows = _holders.setdefault(id(shard), _Holders())
        self._fellows.add(weakref.ref(self, self._fellows.discard))
        if not self.is_borrowed:
            _owners[id(shard)] = self
            vars(shard)[overrides.KEY] = self.watch
        if before is not shard and owner_of(before) is None:
            gradient = before.grad if before.is_leaf else None
            left = None if gradient is None else weakref.ref(gradient)
            _successors[before] = weakref.ref(self), left


_owners: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
_holders: weakref.WeakValueDictionary[int, _Holders] = weakref.WeakValueDictionary()
_successors = WeakIdKeyDictionary()  # a slot, and the gradient that was left behind, both weakly
_slots_by_module = WeakIdKeyDictionary()  # in the order of their making, as on every rank


def owner_of(shard: torch.Tensor) -> Slot | None:
    slot = _owners.get(id(shard))
    return slot if slot is not None and slot.shard is shard else None


def holders_of(ids: Collection[int]) -> list[Slot]:
    """Every slot that holds a shard with one of these ids."""
    slots = [reference() for key in ids for reference in tuple(_holders.get(key, ()))]
    return [slot for slot in slots if slot is not None and id(slot.shard) in ids]


def successor_of(param: torch.Tensor) -> Slot | None:
    """The slot from which `fully_shard`, or a later assignment, has displaced this parameter."""
    entry = _successors.get(param)
    return None if entry is None else entry[0]()


@contextlib.contextmanager
def grad_dtypes_kept(module: nn.Module) -> Iterator[None]:
    """For a module's conversion. A gradient of a chosen dtype only follows its shard's device."""
    slots = [slot for layer in module.modules() for slot in slots_of(layer)]
    gradients = []
    for slot in slots:
        if isinstance(shard := slot.table.get(slot.key), DTensor):
            slot.keep_grad_dtype(shard)
            if slot.has_grad_dtype and shard.grad is not None:
                gradients.append((shard, shard.grad))
                with _compat.quick_attributes():
                    shard.grad = None
    try:
        yield
    finally:
        for slot in slots:
            if slot.has_grad_dtype and isinstance(shard := slot.table.get(slot.key), DTensor):
                slot.keep_grad_dtype(shard)
        for shard, gradient in gradients:
            if shard.is_meta or not gradient.is_meta:
                shard.grad = gradient.to(shard.device)


def has_fresh_gradient(param: torch.Tensor) -> bool:
    """Whether it has a gradient, other than one from before it was displaced."""
    if (gradient := param.grad) is None:
        return False
    # Most parameters have no weak reference, and so no entry.
    entry = _successors.get(param) if weakref.getweakrefcount(param) else None
    return entry is None or entry[1] is None or entry[1]() is not gradient


def slots_of(module: nn.Module) -> list[Slot]:
    return list(_slots_by_module.get(module, ()))
