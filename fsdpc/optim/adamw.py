"""One AdamW step of one parameter group: its tensors, in the form that the engine takes."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.adamw import adamw as torch_adamw

from fsdpc import _compat
from fsdpc._compat import devices, dtensors
from fsdpc._compat.devices import has_kernels
from fsdpc._compat.optimizers import (
    box_of,
    casting_loaded_state,
    divide,
    has_values,
    locals_of,
    sharded_alike,
    spec_of,
)
from fsdpc._compat.tensors import PLAIN, by_kind, check_plain

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_NARROW = frozenset({torch.bfloat16, torch.float16, torch.complex32})
_grad_of = operator.attrgetter("grad")
_dtype_of = operator.attrgetter("dtype")

# What the noise of a 16-bit parameter's rounding depends on: fsdpc_place in csrc/core/device.h.
Place = tuple[int, int, int, int]
# By the parameter's number. Each holds while the parameter has the spec beside it.
KnownPlaces = dict[int, tuple[object, Place]]


class Batch:
    """The parameters of a group that have a gradient. Making it creates any state that they lack.

    Tensors are looked up afresh at each step and never kept, since users replace and free them.
    """

    def __init__(
        self,
        number: int,
        group: dict[str, Any],
        state: dict[Tensor, Any],
        first: int,
        known: KnownPlaces,
    ) -> None:
        """`first` is the number of the group's first parameter, as the state dict counts them."""
        self._number, self._group = number, group
        self._keys = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
        with _compat.quick_attributes():
            grads = [*map(_grad_of, group["params"])]
        self._params, self._grads = group["params"], [grad for grad in grads if grad is not None]
        if len(self._grads) < len(grads):
            self._params = [p for p, g in zip(self._params, grads, strict=True) if g is not None]
        self._states = [state[param] for param in self._params]
        self._columns = [locals_of(self._params), locals_of(self._placed_grads())]
        try:
            self._collect_state()
        except KeyError:
            self._create_state()
            self._collect_state()
        self._places: tuple[Place, ...] = ()
        if not _NARROW.isdisjoint(map(_dtype_of, self._columns[0])):
            numbered = enumerate(zip(group["params"], grads, strict=True), first)
            self._places = tuple([_place(n, p, known) for n, (p, g) in numbered if g is not None])

    def _placed_grads(self) -> list[Tensor]:
        if sharded_alike(self._params, self._grads):
            return self._grads
        return [self._sharded_like(param, param.grad, "gradient") for param in self._params]

    def _collect_state(self) -> None:
        params, states = self._params, self._states
        self._steps = tuple([state["step"] for state in states])
        self._written = list(params)
        del self._columns[2:]
        for key in self._keys:
            moments = [state[key] for state in states]
            if not sharded_alike(params, moments):
                for i, param in enumerate(params):
                    moments[i] = states[i][key] = self._sharded_like(param, moments[i], key)
            self._written += moments
            self._columns.append(locals_of(moments))

    @torch.inference_mode(False)
    def _create_state(self) -> None:
        for param, state in zip(self._params, self._states, strict=True):
            keys = ["step", *self._keys]
            missing = [key for key in keys if key not in state]
            if missing not in ([], keys, ["max_exp_avg_sq"]):  # AMSGrad may have been switched on
                raise ValueError(
                    f"the state of {self._name(param)} has no {missing[0]}; load the state of an "
                    "Adam or AdamW, or clear all of it"
                )
            (local,) = locals_of([param])
            for key in missing:
                if key == "step":
                    state[key] = _as_step(0, local)
                else:
                    state[key] = _like(param, torch.zeros_like(local, dtype=_moment_dtype(local)))

    def _sharded_like(self, param: Tensor, tensor: Any, role: str) -> Any:
        """Collective if it has to move, as the gradient of a sequence-parallel norm does."""
        if sharded_alike([param], [tensor]):
            return tensor
        self._check_shape(param, tensor, param.shape, role)
        if not isinstance(param, DTensor):
            return tensor.full_tensor()
        mesh, placements = param.device_mesh, param.placements
        if isinstance(tensor, DTensor) and tensor.device_mesh == mesh:
            moved = tensor.redistribute(mesh, placements)
        else:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            moved = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        local = dtensors.settled(dtensors.local_of(moved)).clone()  # not a view of the whole
        return dtensors.wrap(local, mesh, placements, param.shape)

    # ---- Stepping

    def step(self, skip: Tensor | float, scale: Tensor | None) -> None:
        """`scale` is the factor that a scaler has left in the gradients."""
        if not self._params:
            return
        if scale is not None and torch.float16 in map(_dtype_of, self._columns[1]):
            self._step_with_care(skip, scale)  # unscaled in place, small gradients would be zero
            self._unscale(scale)
        else:
            if scale is not None:
                self._unscale(scale)
            if not self._step_at_once(skip):
                self._step_with_care(skip)
        shards, _, *moments = self._columns
        torch.autograd.graph.increment_version(
            [*self._written, *shards, *itertools.chain(*moments), *self._steps]
        )

    def _unscale(self, scale: Tensor) -> None:
        """Divide the gradients in place, as a scaler does for other optimizers."""
        grads = locals_of(self._grads)
        moved = [new for new, old in zip(self._columns[1], grads, strict=True) if new is not old]
        unique = {id(grad): grad for grad in (*grads, *moved)}.values()
        for (device, dtype), alike in by_kind(unique).items():
            if dtype == torch.float16:  # which may not hold the scale
                for grad in alike:
                    grad.copy_(_unscaled(grad, scale))
            else:
                divide(alike, scale.reshape(()).to(device))

    def _step_at_once(self, skip: Tensor | float) -> bool:
        """Step all in one call if the engine can take every tensor as it lies."""
        shards = self._columns[0]
        tensors = list(itertools.chain(*self._columns, self._steps))
        if not (PLAIN.issuperset(map(type, tensors)) and has_kernels(shards[0].device)):
            return False
        if len(set(map(id, shards))) < len(shards):
            return False
        for param, shard in zip(self._params, shards, strict=True):
            if param is shard:  # it may be a gathered parameter that has been freed since
                self._check(param, [shard])
        try:
            self._launch(self._columns, self._steps, self._places, skip)
        except (ValueError, BufferError):
            return False
        except RuntimeError:  # which is how torch declines to export a sparse tensor
            if all(tensor.layout is torch.strided for tensor in tensors):
                raise
            return False
        return True

    def _step_with_care(self, skip: Tensor | float, scale: Tensor | None = None) -> None:
        """Check everything first. Then copy what does not fit, for one parameter at a time."""
        rows = list(zip(*self._columns, strict=True))
        for param, state, row in zip(self._params, self._states, rows, strict=True):
            self._check(param, row)
            state["step"] = _as_step(state["step"], row[0])
        for param, state, row in zip(self._params, self._states, rows, strict=True):
            if _suits_kernels(row):
                self._settle_dtypes(param, state, row)
        self._collect_state()
        rows = list(zip(*self._columns, strict=True))
        places = self._places or [(0, 0, 0, 0)] * len(rows)
        together: dict[torch.device, dict[int, tuple[Any, ...]]] = {}
        for row, step, place in zip(rows, self._steps, places, strict=True):
            if scale is not None:
                row = (row[0], _unscaled(row[1], scale), *row[2:])
            if not _suits_kernels(row):
                self._step_in_torch(row, step, skip)
                continue
            views, dense = _dense(row)
            fits = all(view is copy for view, copy in zip(views, dense, strict=True))
            if fits and scale is None and id(row[0]) not in together.setdefault(step.device, {}):
                together[step.device][id(row[0])] = (*dense, step, place)
                continue
            self._launch([(tensor,) for tensor in dense], (step,), (place,), skip)
            for i, (view, copy) in enumerate(zip(views, dense, strict=True)):
                if i != 1 and view is not copy:
                    view.copy_(copy)
        for table in together.values():
            *columns, steps, places = zip(*table.values(), strict=True)
            self._launch(columns, steps, places, skip)

    @torch.inference_mode(False)
    def _settle_dtypes(self, param: Tensor, state: dict[str, Any], row: Sequence[Tensor]) -> None:
        """Recast the 16-bit moments that the kernels cannot store: a copy back would round them."""
        dtype = _stepped_dtypes(row)[2]
        for key, moment in zip(self._keys, row[2:], strict=True):
            if moment.dtype in _NARROW and moment.dtype != dtype:
                state[key] = _like(param, moment.to(dtype))

    def _launch(
        self,
        columns: list[tuple[Tensor, ...]],
        steps: tuple[Tensor, ...],
        places: tuple[Place, ...],
        skip: Tensor | float,
    ) -> None:
        group, device = self._group, columns[0][0].device
        shards, grads, means, squares, peaks = [*columns, ()][:5]
        lr, beta1, beta2 = (_setting(value, device) for value in (group["lr"], *group["betas"]))
        devices.open_device(device).adamw(
            shards,
            grads,
            means,
            squares,
            peaks,
            steps,
            places,
            lr,
            beta1,
            beta2,
            float(group["eps"]),
            float(group["weight_decay"]),
            group["maximize"],
            _setting(skip, device),
        )

    def _step_in_torch(self, row: Sequence[Tensor], step: Tensor, skip: Tensor | float) -> None:
        """For tensor subclasses, whose operators only they know, and for other devices."""
        if skip:
            return
        group = self._group
        shards, grads, means, squares, peaks = [*([t] for t in row), []][:5]
        torch_adamw(
            shards,
            grads,
            means,
            squares,
            peaks,
            [step],
            foreach=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize")},
        )

    # ---- Errors

    def _name(self, param: Tensor) -> str:
        index = [id(other) for other in self._group["params"]].index(id(param))
        if names := self._group.get("param_names"):
            return str(names[index])
        return f"parameter {index} of group {self._number}"

    def _check_shape(self, param: Tensor, tensor: Any, shape: torch.Size, role: str) -> None:
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            found = f"has shape {tuple(tensor.shape)}" if hasattr(tensor, "shape") else "is missing"
            raise ValueError(
                f"the {role} of {self._name(param)} {found}, but must be a tensor of shape "
                f"{tuple(shape)}; use the state of the same model, with its parameters in the same "
                "order, and load it with torch.distributed.checkpoint if the mesh has changed"
            )

    def _check(self, param: Tensor, row: Sequence[Tensor]) -> None:
        for tensor, role in zip(row, ("value", "gradient", *self._keys), strict=False):
            self._check_shape(param, tensor, row[0].shape, role)
            if type(tensor) in PLAIN:
                try:
                    check_plain(tensor, f"the {role} of", "")
                except (RuntimeError, ValueError):  # finding the name is slow
                    check_plain(tensor, f"the {role} of", self._name(param))


def _setting(value: Any, device: torch.device) -> Tensor | float:
    """A tensor on the kernel's device stays there, so that the host does not wait for it."""
    if isinstance(value, Tensor):
        (value,) = locals_of([value])
        if value.device == device:
            return value.reshape(()).double().resolve_neg()  # type: ignore[no-any-return]
    return float(value)


def _as_step(step: Any, shard: Tensor) -> Tensor:
    """The kernels read it beside the shard, and torch on the host."""
    device = _kernel_device(shard) if _suits_kernels([shard]) else "cpu"
    (step,) = locals_of([step])
    if not isinstance(step, Tensor):
        return torch.tensor(step, dtype=torch.float32, device=device)
    step = step.to(device, torch.float32).resolve_neg()
    return step if step.ndim == 0 else step.reshape(())  # type: ignore[no-any-return]


def _like(param: Tensor, local: Tensor) -> Tensor:
    return dtensors.wrap_gradient(param, local) if isinstance(param, DTensor) else local


def _unscaled(grad: Tensor, scale: Tensor) -> Tensor:
    wide = grad.float() if grad.dtype == torch.float16 else grad
    return wide / scale.reshape(()).to(grad.device)


def _suits_kernels(row: Sequence[Tensor]) -> bool:
    """Torch would round 16 bits to nearest, so those are worth a plain copy, on any device."""
    if row[0].dtype in _NARROW:
        return has_values(row[0])
    return PLAIN.issuperset(map(type, row)) and has_kernels(row[0].device)


def _kernel_device(shard: Tensor) -> torch.device:
    return shard.device if has_kernels(shard.device) else torch.device("cpu")


def _dense(row: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Views in the order of the parameter's memory, and the same, copied where need be.

    A 16-bit parameter keeps the order of its indices, on which its rounding depends.
    """
    shard = row[0]
    views = list(row)
    if not shard.is_contiguous() and shard.dtype not in _NARROW:
        order = sorted(range(shard.ndim), key=shard.stride, reverse=True)
        views = [tensor.permute(order) for tensor in row]
    device, dtypes = _kernel_device(shard), _stepped_dtypes(row)
    return views, [_plain(view, device, dtypes[min(i, 2)]) for i, view in enumerate(views)]


def _plain(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if type(tensor) in PLAIN:
        return tensor.to(device, dtype).resolve_conj().resolve_neg().contiguous()
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    values.copy_(tensor)
    return values.to(device, dtype)


# ---- Parameters of 16 bits


def _moment_dtype(shard: Tensor) -> torch.dtype:
    """In fp16, what a gradient below 5e-3 adds to `exp_avg_sq` is zero, and 256 squared is inf."""
    if shard.dtype not in _NARROW or not _suits_kernels([shard]):
        return shard.dtype
    return torch.complex64 if shard.is_complex() else torch.bfloat16


def _stepped_dtypes(row: Sequence[Tensor]) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    """In which the kernels get a parameter, its gradient and its moments."""
    own, grad, *moments = map(_dtype_of, row)
    if own not in _NARROW:
        widest = functools.reduce(torch.promote_types, moments, torch.promote_types(own, grad))
        return widest, widest, widest
    wide = torch.promote_types(own, torch.float32)
    if own.is_complex or not _NARROW.issuperset(moments):
        return own, wide, wide
    return own, own if grad == own else wide, torch.bfloat16


@contextlib.contextmanager
def keeping_moments_exact(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Around `load_state_dict`, which rounds the moments of a 16-bit parameter to its dtype."""
    loaded: dict[str, Any] = {}

    def recast(_: object) -> None:
        numbers = [number for group in loaded["param_groups"] for number in group["params"]]
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for number, param in zip(numbers, params, strict=True):
            if param.dtype not in _NARROW:
                continue
            (shard,) = locals_of([param])
            for key, moment in loaded["state"].get(number, {}).items():
                if key in _MOMENTS and isinstance(moment, Tensor):
                    dtype = _moment_dtype(shard) if moment.dtype in _NARROW else moment.dtype
                    if dtype != shard.dtype:
                        optimizer.state[param][key] = moment.to(shard.device, dtype)

    with (
        casting_loaded_state(),
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: loaded.update(saved)),
        optimizer.register_load_state_dict_post_hook(recast, prepend=True),
    ):
        yield


def _place(number: int, param: Tensor, known: KnownPlaces) -> Place:
    if not isinstance(param, DTensor):
        return number, 0, 0, 0
    spec, entry = spec_of(param), known.get(number)
    if entry is None or entry[0] is not spec:
        entry = known[number] = spec, (number, *_rows_in_whole(param))
    return entry[1]


def _rows_in_whole(param: DTensor) -> tuple[int, int, int]:
    """The index of the shard's first element, the width of its rows, and the gap after each."""
    whole = tuple(param.shape)
    starts, sizes = box_of(param)
    first = sum(start * math.prod(whole[dim + 1 :]) for dim, start in enumerate(starts))
    cut = [dim for dim in range(1, len(whole)) if sizes[dim] != whole[dim]]
    if not cut or 0 in sizes:
        return first, 0, 0
    if len(cut) > 1:  # its gaps differ, so it gets indices that no other shard has
        return first * (math.prod(whole) | 1), 0, 0
    width = math.prod(sizes[cut[0] :])
    return first, width, math.prod(whole[cut[0] :]) - width
