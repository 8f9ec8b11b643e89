"""The gathered parameters that a unit's forward sees: autograd's leaves."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fsdpc import _compat
from fsdpc._compat import dtensors, overrides
from fsdpc._params.sharding import Parallel
from fsdpc._params.slots import Slot

OnGradient = Callable[[torch.Tensor], None]
# A leaf, and what its `.data` gave, or None if that was assigned.
Touches = list[tuple["Leaf", torch.Tensor | None]]

_SLOT = "_fsdpc_slot"
_DATA: Any = vars(torch.Tensor.__base__)["data"]


class Leaf(nn.Parameter):
    """It shares its attributes with its shard, and notes `.data`, which no version counter does."""

    _fsdpc_touches: Touches

    @property
    def data(self) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return self.detach()
        alias = _DATA.__get__(self)
        if overrides.KEY not in vars(self) and not alias.is_inference():
            self._fsdpc_touches.append((self, alias))
        return alias

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # With another dtype or device it is a cast, which lasts as long as the gathered copy.
        if overrides.KEY not in vars(self) and isinstance(values, torch.Tensor):
            alike = values.dtype is self.dtype and values.device == self.device
            if alike and not (type(values) in _DENSE and self.is_set_to(values)):
                self._fsdpc_touches.append((self, None))
        _DATA.__set__(self, values)

    def _attributes(self) -> dict[str, Any]:
        slot = slot_of_leaf(self)
        return vars(self if slot is None else slot.shard)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(_OWN) and name in (attributes := self._attributes()):
            return attributes[name]
        raise AttributeError(f"'Parameter' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(_OWN) or hasattr(Leaf, name):
            super().__setattr__(name, value)
        else:
            self._attributes()[name] = value

    def __delattr__(self, name: str) -> None:
        if not name.startswith(_OWN) and name in (attributes := self._attributes()):
            del attributes[name]
        else:
            super().__delattr__(name)

    def _as_parameter(self) -> nn.Parameter:
        return nn.Parameter(self.detach().to(copy=True), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return self._as_parameter()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_parameter().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_parameter())


_DENSE = (torch.Tensor, nn.Parameter, Leaf)
_OWN = ("__", "_dynamo", "_is_param")  # the starts of names that are about this one object


def slot_of_leaf(tensor: torch.Tensor) -> Slot | None:
    """Where it belongs, if it is a gathered parameter, also one that has been resharded since."""
    reference = tensor.__dict__.get(_SLOT)
    return None if reference is None else reference()


def belong(param: torch.Tensor, slot: Slot) -> None:
    vars(param)[_SLOT] = _Belonging(slot)


class _Belonging(weakref.ref[Slot]):
    def __reduce__(self) -> Any:
        return type(None), ()


def point(param: torch.Tensor, values: torch.Tensor) -> None:
    """`param.data = values`, unnoted."""
    with _compat.quick_attributes():
        _DATA.__set__(param, values)


def values_of(param: torch.Tensor) -> torch.Tensor:
    """`param.data`, unnoted."""
    return _DATA.__get__(param)


@torch.inference_mode(False)
def leaf(
    values: torch.Tensor,
    parallel: Parallel | None,
    on_gradient: OnGradient,
    touches: Touches | None = None,
) -> nn.Parameter:
    """A `Leaf`, if there is a list for its `touches`, and its values are a plain tensor."""
    annotation = None if parallel is None else parallel.annotation
    if parallel is not None and annotation is None:
        values = dtensors.wrap(values, parallel.mesh, parallel.placements, parallel.shape)
    param = nn.Parameter(values, requires_grad=values.is_floating_point() or values.is_complex())
    if param.requires_grad:
        param.register_post_accumulate_grad_hook(on_gradient)
    if annotation is not None:
        annotation.put_on(param)
    stands_for_shard = type(param) is nn.Parameter and (annotation is None or annotation.is_whole)
    if touches is not None and stands_for_shard:
        vars(param)["_fsdpc_touches"] = touches
        param.__class__ = Leaf
    return param
