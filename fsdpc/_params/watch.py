"""How fsdpc sees what is done to a shard, and gives it the meaning that it has on a whole weight.

A shard is exactly a DTensor. It has a `Watch` as an attribute of its own, under the name
`__torch_function__`, so torch hands every call on it to this file, and calls on other tensors never
come here. The watch passes on to a shard's gradient, its views and what is computed from it. A
gathered parameter has one while it is lent, outside its unit's forward, and stands for its shard.

DTensor does the work where it is right. Otherwise the call runs on whole values.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, increment_version
from torch.distributed.tensor import DTensor

from fsdpc import _C, _compat
from fsdpc._compat import dtensors, gradients, overrides
from fsdpc._compat.dtensors import local_of
from fsdpc._compat.overrides import KEY, watch_of
from fsdpc._params import linking, wholes
from fsdpc._params.bucket import OwnHook, bucket_of
from fsdpc._params.operators import DESCRIBING, Kind, kind_of, members, tensors_in, with_tensors
from fsdpc._params.slots import Slot, holders_of

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Path = tuple[Callable[[Tensor], Tensor], ...]

_GRADIENT_STATE = ["grad", "requires_grad", "grad_dtype"]


class Watch(_C.Sieve):
    """Of a sharded tensor. That of a view knows its `root`, and the `path` of calls from there."""

    __slots__ = ("path", "root", "slot")
    harmless = (
        DESCRIBING
        | members([*_GRADIENT_STATE, "data_ptr", "untyped_storage", "retain_grad"])
        | members(["requires_grad", "grad_dtype"], "__set__")
    )
    bypass = overrides.bypass

    def __init__(
        self, slot: weakref.ref[Slot], root: Tensor | None = None, path: Path = ()
    ) -> None:
        self.slot, self.root, self.path = slot, root, path

    def __reduce__(self) -> Any:
        """For those who copy a tensor's attributes one by one."""
        return getattr, (DTensor, KEY)

    @_compat.hide_from_compiler
    def handle(self, func: Function, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # These run other code, which needs its `__torch_function__`. They may have been wrapped.
        if func is torch.autograd.grad:
            return _grad(func, *args, **kwargs)
        if func is torch.autograd.backward or func is Tensor.backward:
            return _backward(func, *args, **kwargs)
        with _compat.quick_attributes():
            if self.slot() is None and func not in _COPYING:
                return func(*args, **kwargs)
            if (route := _ROUTES.get(func)) is not None:
                return route(func, *args, **kwargs)
            if func is Tensor.__format__ and not args[1]:  # as `str` does, on this rank alone
                return func(*args)
            kind = kind_of(func)
            if kind.is_foreach and args and _is_mixed(args[0]):
                return _in_two_parts(func, kind, args, kwargs)
            if kind.writes or kwargs.get("out") is not None:
                return _write(func, kind, args, kwargs)
            if len(types) > 1 and not all(map(_is_ours, types)):
                _catch_up_loans(tensors_in(args, kwargs))
                return NotImplemented  # the other class's turn
            return _read(func, kind, args, kwargs)


class Loan(Watch):
    """Of a gathered parameter outside its unit's forward, or of a view of one."""

    __slots__ = ("local",)
    harmless = DESCRIBING
    local: Tensor  # of a view: its shard's when it was taken. After `.data =` it keeps to that.

    @_compat.hide_from_compiler
    def handle(self, func: Function, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return self.bypass(func, types, args, kwargs or {})
        if _compat.in_backward():
            if func not in _OF_THE_SHARD:
                _gather_again(tensors_in(args, kwargs or {}))
            return self.bypass(func, types, args, kwargs or {})
        if func in _OF_THE_SHARD and self.root is None and (slot := self.slot()) is not None:
            return func(slot.shard, *args[1:], **(kwargs or {}))
        return super().handle(func, types, args, kwargs)


class Own(Watch):
    """Of a replicated DTensor in a graph, whose value and gradient may be each rank's own."""

    __slots__ = ()


class Cast(Watch):
    """Of a shard's cast in a graph. Its whole value is the cast of the shard's, by `steps`."""

    __slots__ = ("steps",)
    steps: Path


class LentView(Tensor):
    """Torch asks no exact `Tensor` for its `__torch_function__`."""

    __torch_function__ = overrides.bypass


def _is_ours(kind: type) -> bool:
    return kind is DTensor or kind is Tensor or getattr(kind, KEY) is overrides.bypass


def _slot_of(tensor: object) -> Slot | None:
    watch = watch_of(tensor)
    return None if watch is None else watch.slot()


def _origin(tensor: Tensor) -> tuple[Tensor, Path]:
    """The sharded tensor of which this is a view, or for which it stands, and the way from it."""
    if (watch := watch_of(tensor)) is None or (slot := watch.slot()) is None:
        return tensor, ()
    if type(watch) is Loan:
        if _is_left_behind(watch, slot):
            return _follow(dtensors.wrap_gradient(slot.shard, watch.local), slot.watch), watch.path
        return slot.present(), watch.path
    return tensor if watch.root is None else watch.root, watch.path


def _is_left_behind(loan: Loan, slot: Slot) -> bool:
    return loan.root is not None and loan.local is not local_of(slot.shard)


def _of_view(watch: Watch, source: Tensor, step: Callable[[Tensor], Tensor]) -> Watch:
    root = source if watch.root is None else watch.root
    view = (Watch if type(watch) is Cast else type(watch))(watch.slot, root, (*watch.path, step))
    if isinstance(view, Loan) and (slot := watch.slot()) is not None:
        view.local = local_of(slot.shard) if watch.root is None else watch.local  # type: ignore[attr-defined]
    return view


def _is_mixed(column: Any) -> bool:
    return isinstance(column, list | tuple) and len({type(each) is DTensor for each in column}) > 1


def _in_two_parts(func: Function, kind: Kind, args: Args, kwargs: Kwargs) -> Any:
    """A `_foreach_` call on sharded and plain tensors, such as a model's with added layers."""
    results: dict[int, Tensor] = {}
    for sharded in True, False:
        rows = [i for i, each in enumerate(args[0]) if (type(each) is DTensor) is sharded]
        part = tuple([a[i] for i in rows] if isinstance(a, list | tuple) else a for a in args)
        found = (_write if kind.writes else _read)(func, kind, part, kwargs)
        results.update(() if kind.writes else zip(rows, found, strict=True))
    return None if kind.writes else [results[i] for i in sorted(results)]


# ---- Reading


def _read(func: Function, kind: Kind, args: Args, kwargs: Kwargs) -> Any:
    operands = tensors_in(args, kwargs)
    loans = [each for each in operands if type(watch_of(each)) is Loan]
    records = torch.is_grad_enabled() and any(e.requires_grad for e in operands if watch_of(e))
    is_rounded = any(each.dtype is not _origin(each)[0].dtype for each in loans)
    if is_rounded and kind.copies and not records and all(map(_is_unlendable, operands)):
        # The result may be written back, so it has the master's precision.
        args, kwargs = with_tensors(_unlent, args, kwargs)
        operands, loans, is_rounded = tensors_in(args, kwargs), [], False
    sharded = [each for each in operands if isinstance(each, DTensor)]
    for root, _ in map(_origin, sharded) if gradients.in_custom_forward() else ():
        if isinstance(root, DTensor) and root.requires_grad and (slot := _slot_of(root)):
            _expect_any_gradient(root, slot)
    if not _catch_up_loans(loans) or (sharded and _misleads(kind, operands, args, records)):
        return _on_whole_values(func, kind, args, kwargs)
    try:
        result = func(*args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        wants_master = is_rounded and "dtype" in str(error)
        if not (wants_master or (sharded and _whole_values_may_help(error, operands))):
            raise
    else:
        if not (records and _was_gathered(result, sharded)):
            if result is not None:
                _pass_on(func, args, kwargs, operands, result)
            if loans and torch.is_grad_enabled():
                _gather_before_backward(loans, result)
            return result
    return _on_whole_values(func, kind, args, kwargs)


def _catch_up_loans(operands: list[Tensor]) -> bool:
    """Whether all that are lent now have their shards' values."""
    for tensor in operands:
        if type(watch := watch_of(tensor)) is Loan and (slot := watch.slot()) is not None:
            bucket, leaf = bucket_of(slot), tensor if watch.root is None else watch.root
            if (
                bucket is None
                or _is_left_behind(watch, slot)
                or not bucket.front.serves(slot, leaf)
            ):
                return False
    return True


def _gather_before_backward(loans: list[Tensor], result: Any) -> None:
    """The graph may have saved them, and their unit may be resharded by then."""
    buckets = dict.fromkeys(bucket_of(slot) for slot in map(_slot_of, loans) if slot is not None)
    for tensor in tensors_in((result,), {}):
        for bucket in buckets if tensor.grad_fn is not None else ():
            if bucket is not None and (unit := bucket.unit()) is not None:
                tensor.grad_fn.register_prehook(functools.partial(_reach_use, unit))  # type: ignore[union-attr]


def _gather_again(operands: list[Tensor]) -> None:
    """A custom Function's backward reads what it has saved."""
    for slot in filter(None, (_slot_of(each) for each in operands if type(watch_of(each)) is Loan)):
        if (bucket := bucket_of(slot)) and not bucket.core.gathered and (unit := bucket.unit()):
            unit.reach_use()


@_compat.hide_from_compiler
def _reach_use(unit: _C.Unit, *_: Any) -> None:
    unit.reach_use()


def _misleads(kind: Kind, operands: list[Tensor], args: Args, records: bool) -> bool:
    """Whether DTensor would give another result than the whole values do."""
    sharded = [each for each in operands if isinstance(each, DTensor)]
    plain = [each for each in operands if not isinstance(each, DTensor)]
    if kind.is_random:  # on a GPU it gives each rank its own part of the stream
        return any(each.device.type == "cpu" for each in sharded)
    is_largest = any(isinstance(each, float) and math.isinf(each) for each in args)  # as a norm
    needs_elements = kind.needs_elements or (is_largest and not kind.is_elementwise)
    if needs_elements and any(map(dtensors.leaves_a_rank_empty, sharded)):
        return True
    if kind.exports:
        return not all(map(_is_replicated, sharded)) or kind.wants_whole
    if plain and (kind.wants_whole or (kind.writes and operands[0] is plain[0])):
        return True
    if not records:
        return torch.is_grad_enabled() and any(p.requires_grad and p.numel() == 1 for p in plain)
    # It takes a plain tensor or a number for replicated, though that may come from a rank's batch.
    has_numbers = kind.is_elementwise and any(isinstance(each, int | float) for each in args)
    return bool(plain or kind.selects) or any(
        type(watch_of(each)) is Own or _is_hooked(each) or (has_numbers and _is_small(each))
        for each in sharded
    )


def _is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _is_small(tensor: DTensor) -> bool:
    """A single number, or the result of a reduction."""
    return tensor.numel() == 1 or _is_partial(tensor)


def _is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def _is_hooked(tensor: DTensor) -> bool:
    """Hooks must see all of a shard's gradient at once, so it all goes by the gathered leaf."""
    hooks = _compat.hooks_of(tensor) or {}
    is_shard = (slot := _slot_of(tensor)) is not None and slot.shard is tensor
    return is_shard and (
        gradients.has_hooks(tensor) or not set(map(type, hooks.values())) <= {OwnHook}
    )


def _was_gathered(result: Any, operands: list[DTensor]) -> bool:
    """Then DTensor's backward would take each rank's gradient of the result for the mean."""
    results = [each for each in tensors_in((result,), {}) if each.requires_grad]
    return bool(operands) and any(type(r) is DTensor and _is_replicated(r) for r in results)


def _whole_values_may_help(error: Exception, operands: list[Tensor]) -> bool:
    """Whether DTensor has refused the call, as it does on every rank."""
    meshes = {each.device_mesh for each in operands if isinstance(each, DTensor)}
    words = (
        "mixed torch.Tensor and DTensor",
        "harding propagation",
        "sharding strategy",
        "version_counter",
    )
    is_mixed = any(not isinstance(each, DTensor) and each.numel() != 1 for each in operands)
    return (
        len(meshes) == 1
        and not isinstance(error, torch.OutOfMemoryError)
        and (is_mixed or any(word in str(error) for word in words))
    )


def _pass_on(
    func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor], result: Any
) -> None:
    source = next((each for each in operands if _slot_of(each)), None)
    if source is None or (type(watch_of(source)) is Loan and hasattr(func, "tags")):
        return  # the second is an operator of a compiled graph, which wants plain tensors
    watch, is_many = watch_of(source), isinstance(result, list | tuple)
    base = source if (base := _compat.base_of(source)) is None else base
    for i, tensor in enumerate(result if is_many else [result]):
        if not isinstance(tensor, Tensor) or KEY in vars(tensor):
            continue
        if _compat.base_of(tensor) is base and args and source is args[0]:
            step = functools.partial(_step, func, args[1:], kwargs, i if is_many else None)
            _follow(tensor, _of_view(watch, source, step))
            if type(source) is DTensor and source.is_leaf and tensor.grad_fn is not None:
                _expect_any_gradient(source, watch.slot())
        elif type(tensor) is DTensor:
            slot, (root, path) = watch.slot(), _origin(source)
            vars(tensor)[KEY] = slot.watch
            if tensor.grad_fn is not None:
                _expect_any_gradients(operands)
                if root is slot.shard and kind_of(func).casts and source is args[0]:
                    vars(tensor)[KEY] = cast = Cast(watch.slot)
                    cast.steps = (*path, functools.partial(Tensor.to, dtype=tensor.dtype))


def _step(func: Function, args: Args, kwargs: Kwargs, index: int | None, tensor: Tensor) -> Any:
    result = func(tensor, *args, **kwargs)
    return result if index is None else result[index]


def _follow(tensor: Tensor, watch: Watch) -> Tensor:
    if type(tensor) is Tensor:
        tensor.__class__ = LentView
    vars(tensor)[KEY] = watch
    return tensor


def _alias(func: Function, tensor: Tensor) -> Tensor:
    """`.data` and `detach()`. With one local tensor between them, a write to either is seen."""
    watch = watch_of(tensor)
    if type(watch) is Loan and func == _GET_DATA:
        master = _unlent(tensor)
        if master.dtype is not tensor.dtype:  # `.data` is for writing, at the master's precision
            return _alias(func, master)
    if type(watch) is Loan:
        return _follow(func(tensor), _of_view(watch, tensor, Tensor.detach))
    assert isinstance(tensor, DTensor)
    local = local_of(tensor)
    alias = dtensors.wrap_like(tensor, local) if func == _GET_DATA else func(tensor)
    if not local.requires_grad:
        dtensors.set_local(alias, local)
    if watch.root is not None:
        watch = _of_view(watch, tensor, Tensor.detach)
    return _follow(alias, watch)


# ---- Writing


def _written(args: Args, kwargs: Kwargs) -> Any:
    given = kwargs.get("out")
    return given if given is not None else args[0] if args else next(iter(kwargs.values()))


def _write(func: Function, kind: Kind, args: Args, kwargs: Kwargs) -> Any:
    given = _written(args, kwargs)
    targets = tensors_in((given,), {})
    if not any(isinstance(each, DTensor) or watch_of(each) for each in targets):
        return _read(func, kind, args, kwargs)
    if kind.is_elementwise and args and given is args[0] and _write_locally(func, args, kwargs):
        return given if isinstance(given, Tensor) else None

    in_graph = torch.is_grad_enabled() and any(each.grad_fn is not None for each in targets)
    is_plain = any(not isinstance(each, DTensor) for each in targets if watch_of(each))
    draws_here = kind.is_random and not is_plain and targets[0].device.type != "cpu"
    is_local = kind.is_elementwise and _all_sharded(args, kwargs)
    is_right = (is_local or draws_here) and all(map(_is_in_place, targets))  # in DTensor's hands
    is_right = is_right and not any(isinstance(t, DTensor) and _is_partial(t) for t in targets)
    if not (in_graph or kind.is_foreign or is_right):
        with torch.no_grad():
            return _on_whole_values(func, kind, args, kwargs)
    result = func(*args, **kwargs)
    for target in targets:
        if isinstance(root := _origin(target)[0], DTensor) and isinstance(target, DTensor):
            _note_write(root, target, kind.is_random)
    return result


def _all_sharded(args: Args, kwargs: Kwargs) -> bool:
    return all(
        isinstance(each, DTensor) or (each.numel() == 1 and not watch_of(each))
        for each in tensors_in(args, kwargs)
    )


def _is_in_place(tensor: Tensor) -> bool:
    """Whether it lies in its root's memory. DTensor makes a copy for a view across shards."""
    root = _origin(tensor)[0]
    return root is tensor or (
        isinstance(tensor, DTensor) and _compat.shares_storage(root, local_of(tensor))
    )


def _write_locally(func: Function, args: Args, kwargs: Kwargs) -> bool:
    """An elementwise write needs only each operand's rows, which is quicker than DTensor too."""
    is_many = not isinstance(args[0], Tensor)
    targets = [*map(_unlent, args[0])] if is_many else [_unlent(args[0])]
    records = torch.is_grad_enabled()
    if not all(type(each) is DTensor and _is_in_place(each) for each in targets):
        return False

    def rows(operand: Any, target: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        operand = _unlent(operand)
        if records and operand.requires_grad:
            raise LookupError
        if type(operand) is DTensor:
            if not dtensors.lie_alike(operand, target):
                raise LookupError
            return local_of(operand)
        if watch_of(operand):
            raise LookupError
        if operand.numel() == 1:
            return operand.reshape(())
        return wholes.cut(operand.expand(target.shape), target)

    def column(operand: Any) -> Any:
        if not is_many:
            return rows(operand, targets[0])
        if isinstance(operand, list | tuple) and len(operand) == len(targets):
            return [*map(rows, operand, targets)]
        if isinstance(operand, DTensor):
            raise LookupError
        return operand

    try:
        local_args, local_kwargs = [*map(column, args)], {k: column(v) for k, v in kwargs.items()}
    except LookupError:
        return False
    func(*local_args, **local_kwargs)
    may_differ = not _all_sharded(args, kwargs)
    for target in targets:
        _note_write(_origin(target)[0], target, may_differ)
    return True


def _unlent(tensor: Tensor) -> Tensor:
    """The shard in the place of a lent parameter, or of its `.data`."""
    if type(tensor) is DTensor or type(watch_of(tensor)) is not Loan:
        return tensor
    root, path = _origin(tensor)
    if not isinstance(root, DTensor) or any(step is not Tensor.detach for step in path):
        return tensor
    return _alias(_GET_DATA, root) if path else root


def _is_unlendable(tensor: Tensor) -> bool:
    return isinstance(_unlent(tensor), DTensor)


def _note_write(root: Any, target: Tensor, may_differ: bool) -> None:
    """DTensor moves no local tensor's version, and in some operators not even its own.

    With `may_differ`, replicas may have written different values.
    """
    increment_version((target, local := local_of(root)))
    slot = _slot_of(root)
    if (
        slot is not None
        and local is local_of(slot.shard)
        and (bucket := bucket_of(slot)) is not None
    ):
        if may_differ:
            bucket.doubt()
        bucket.front.follow_write(slot)


def _assign(func: Function, tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`. As in torch, who holds the old `.data` keeps the old values."""
    if not isinstance(values, Tensor):
        return func(tensor, values)  # type: ignore[no-any-return]
    slot, is_lent = _slot_of(tensor), type(watch_of(tensor)) is Loan
    assert slot is not None
    if watch_of(tensor).root is not None:  # a view becomes a tensor of its own
        del vars(tensor)[KEY]
        if not isinstance(tensor, DTensor):
            return func(tensor, values)  # type: ignore[no-any-return]
        vars(tensor)[KEY] = slot.watch
    like: Any = slot.shard if is_lent else tensor
    if type(watch_of(values)) is Loan:  # which may have to outlast a write to its shard
        with torch.no_grad():
            values = _on_whole_values(Tensor.clone, kind_of(Tensor.clone), (values,), {})
    if is_lent and values.dtype is tensor.dtype:
        values = values.to(like.dtype)
    if is_cut := not (isinstance(values, DTensor) and dtensors.same_sharding(values, like)):
        whole = wholes.joined(values) if isinstance(values, DTensor) else values
        values = wholes.sharded_like(whole, like)
    dtensors.rebind(like, values)
    if like is slot.shard and (bucket := bucket_of(slot)) is not None:
        bucket.shards.is_outdated = True
        if is_cut:
            bucket.doubt()
        bucket.front.follow_write(slot)
    return None


# ---- Whole values


def _on_whole_values(func: Function, kind: Kind, args: Args, kwargs: Kwargs) -> Any:
    """Collective. Runs the call as the unsharded model would, and keeps what it writes."""
    operands = tensors_in(args, kwargs)
    others = {each.dtype for each in operands if not (type(each) is DTensor or watch_of(each))}
    gathered: dict[int, tuple[Any, Tensor, int]] = {}  # by the root's local tensor
    stand_ins: list[tuple[Tensor, Tensor]] = []
    records, writes = torch.is_grad_enabled(), kind.writes or kwargs.get("out") is not None

    def whole(tensor: Tensor) -> Tensor:
        root, path = _origin(tensor)
        if type(cast := watch_of(root)) is Cast and records and not writes:
            slot = cast.slot()
            if slot is not None and _compat.version(root) == 0:
                root, path = slot.shard, (*cast.steps, *path)
        values = root
        if isinstance(root, DTensor):
            if (key := id(local_of(root))) not in gathered:
                is_blank = kind.ignores_values and tensor is operands[0]
                is_blank = is_blank and all(step is Tensor.detach for step in path)
                values = _blank(root) if is_blank else _whole_root(root)
                gathered[key] = root, values, _compat.version(values)
            values = gathered[key][1]
        elif root is tensor:
            return tensor
        for step in path:
            values = step(values)
        if not (tensor if path else root).requires_grad:
            values = values.detach()
        if not writes:
            values = values.to(_dtype_to_compute_in(tensor, others))
        stand_ins.append((tensor, values))
        return values

    with torch.inference_mode(False), torch.set_grad_enabled(records):  # for the version counters
        whole_args, whole_kwargs = with_tensors(whole, args, kwargs)
    result = func(*whole_args, **whole_kwargs)
    with torch.no_grad():
        # Some operators move no version.
        targets = tensors_in((_written(args, kwargs),), {}) if writes else []
        written = {id(_origin(each)[0]) for each in targets}
        for root, values, version in gathered.values():
            if id(root) in written or _compat.version(values) != version:
                wholes.store(values, root)
                _note_write(root, root, kind.is_random or not _all_sharded(args, kwargs))
        for tensor, values in stand_ins:
            if result is values and writes:
                if isinstance(tensor, DTensor) and (
                    tensor.shape != values.shape or not _is_in_place(tensor)
                ):
                    wholes.store(values, tensor)
                elif not isinstance(tensor, DTensor) and type(watch_of(tensor)) is Watch:
                    tensor.copy_(values)
                return tensor
    if kind.ignores_values and isinstance(like := operands[0], DTensor):
        return _follow(wholes.sharded_like(result, like), watch_of(like))
    if stand_ins and args and stand_ins[0][0] is args[0] and not writes:
        _follow_views(func, args, kwargs, stand_ins[0][1], result)
    return _as_dtensor_would(result, operands) if records and not writes else result


def _follow_views(func: Function, args: Args, kwargs: Kwargs, whole: Tensor, result: Any) -> None:
    """A view of a whole value is a copy, and writes to it must reach the shard."""
    watch, is_many = watch_of(args[0]), isinstance(result, list | tuple)
    for i, view in enumerate(result if is_many else [result]) if watch else ():
        is_view = type(view) is Tensor and _compat.shares_storage(view, whole)
        if is_view and view.grad_fn is None:
            step = functools.partial(_step, func, args[1:], kwargs, i if is_many else None)
            root, path = _origin(args[0])
            _follow(view, Watch(watch.slot, root, (*path, step)))


def _as_dtensor_would(result: Any, operands: list[Tensor]) -> Any:
    """A script may go on with `full_tensor()`, where DTensor would have taken the call."""
    sharded = [each for each in operands if isinstance(each, DTensor) and watch_of(each)]
    plain = [each for each in operands if not isinstance(each, DTensor)]
    if not sharded or any(each.requires_grad or each.numel() != 1 for each in plain):
        return result
    mesh, watch = sharded[0].device_mesh, Own(watch_of(sharded[0]).slot)

    def wrapped(tensor: Tensor) -> Tensor:
        return _follow(DTensor.from_local(tensor, mesh), watch) if tensor.requires_grad else tensor

    return with_tensors(wrapped, (result,), {})[0][0]


def _blank(root: DTensor) -> Tensor:
    return torch.empty(root.shape, dtype=root.dtype, device=local_of(root).device)


def _whole_root(root: DTensor) -> Tensor:
    if (slot := _slot_of(root)) is None or (bucket := bucket_of(slot)) is None:
        return dtensors.settled(root.full_tensor())
    if type(watch_of(root)) is Own:
        return root.to_local()
    if not (local_of(root).is_meta or _is_replicated(root)):
        bucket.meet(f"{slot.name} is sharded, so using its whole value")
    return linking.whole_with_gradient(root, slot)


def _dtype_to_compute_in(tensor: Tensor, others: set[torch.dtype]) -> torch.dtype:
    """The master's or the policy's, if other operands have that and none has the tensor's own."""
    slot = _slot_of(tensor)
    if slot is None or tensor.dtype in others or (bucket := bucket_of(slot)) is None:
        return tensor.dtype
    usual = slot.shard.dtype, bucket.compute_dtype(slot)
    return next((d for d in usual if d in others and tensor.dtype in usual), tensor.dtype)


def _expect_any_gradients(operands: list[Tensor]) -> None:
    for root, _ in map(_origin, operands):
        if (slot := _slot_of(root)) is not None and root is slot.shard and root.requires_grad:
            _expect_any_gradient(root, slot)


def _expect_any_gradient(tensor: DTensor, slot: Slot) -> None:
    """A custom Function gives this rank's whole gradient, and DTensor one in any placement."""
    if OwnHook not in map(type, (_compat.hooks_of(tensor) or {}).values()):
        like = None if tensor is slot.shard else (tensor.device_mesh, tensor.placements)
        tensor.register_hook(OwnHook(_conform, weakref.ref(slot), like))


def _conform(reference: weakref.ref[Slot], like: Any, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or (slot := reference()) is None or (bucket := bucket_of(slot)) is None:
        return None
    with _compat.quick_attributes():
        if isinstance(gradient, DTensor):
            if like is None and not dtensors.same_sharding(gradient, slot.shard):
                gradient = gradient.redistribute(placements=slot.shard.placements)
        elif like is None:
            gradient = wholes.reduced(gradient, slot, bucket.scale)
        else:
            mean = wholes.averaged(gradient, bucket.data.groups, bucket.scale)
            gradient = DTensor.from_local(mean, like[0])
        return gradient if watch_of(gradient) else _follow(gradient, slot.watch)


@_compat.hide_from_compiler
def _full_tensor(method: Function, tensor: DTensor, **options: Any) -> Tensor:
    slot = _slot_of(tensor)
    with _compat.quick_attributes():
        records = tensor.requires_grad and torch.is_grad_enabled()
        if slot is not None and tensor.requires_grad and gradients.in_custom_forward():
            _expect_any_gradient(tensor, slot)
        if slot is not None and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # older DTensors fail in that mode
                return method(tensor, **options)  # type: ignore[no-any-return]
        if (
            slot is None
            or type(watch_of(tensor)) is Own
            or not records
            or options.get("grad_placements") is not None
        ):
            return method(tensor, **options)  # type: ignore[no-any-return]
        return linking.whole_with_gradient(tensor, slot)


@_compat.hide_from_compiler
def _to_local(method: Function, tensor: DTensor, **options: Any) -> Tensor:
    slot = _slot_of(tensor)
    with _compat.quick_attributes():
        if slot is None or type(watch_of(tensor)) is Own:
            return method(tensor, **options)  # type: ignore[no-any-return]
        if local_of(tensor) is local_of(slot.shard) and (bucket := bucket_of(slot)) is not None:
            bucket.expose(slot)
        if not torch.is_grad_enabled() or options.get("grad_placements") is not None:
            return method(tensor, **options)  # type: ignore[no-any-return]
        return linking.local_with_gradient(tensor, slot)


@_compat.hide_from_compiler
def _redistribute(method: Function, tensor: DTensor, *args: Any, **options: Any) -> Tensor:
    slot = _slot_of(tensor)
    with _compat.quick_attributes():
        result = method(tensor, *args, **options)
    watch = watch_of(tensor)
    return result if slot is None else _follow(result, watch if type(watch) is Own else slot.watch)


# ---- Gradients


def _set_gradient(func: Function, tensor: Any, gradient: Tensor | None = None) -> None:
    slot = _slot_of(tensor)
    if slot is not None and tensor is slot.shard:
        if gradient is None:
            if (bucket := bucket_of(slot)) is not None:
                bucket.drop_unsynced(slot)
        elif type(gradient) is Tensor and gradient.shape == tensor.shape and not gradient.is_sparse:
            gradient = _follow(wholes.sharded_like(gradient, tensor), slot.watch)
    tensor.grad = gradient


def _register_hook(func: Function, tensor: Tensor, hook: Function) -> Any:
    slot = _slot_of(tensor)
    if slot is not None and (bucket := bucket_of(slot)) is not None:
        bucket.expect_hooks()
    return func(tensor, hook)


def _leaves_of(slot: Slot) -> list[Tensor]:
    """The gathered parameters of its shard: one for each unit that holds that."""
    held = {bucket: each for each in holders_of({id(slot.shard)}) if (bucket := bucket_of(each))}
    return [bucket.leaves[each.index] for bucket, each in held.items() if bucket.has_leaves()]


def _edges(tensor: Any) -> list[Any]:
    """Where a gradient for this input may arrive: at itself, and at its gathered parameters."""
    slot = _slot_of(tensor)
    if slot is None or not tensor.requires_grad:
        return [tensor]
    with _compat.quick_attributes():
        leaves = _leaves_of(slot) if tensor is slot.shard else []
        return [get_gradient_edge(each) for each in (tensor, *leaves) if each.requires_grad]


def _backward(func: Function, outputs: Any, *args: Any, inputs: Any = None, **options: Any) -> Any:
    if inputs is not None:
        given = [inputs] if isinstance(inputs, Tensor) else inputs
        given = given.values() if isinstance(given, dict) else given
        lent = [_origin(each)[0] for each in given if type(watch_of(each)) is Loan]
        inputs = [edge for each in (*given, *lent) for edge in _edges(each)]
    with _unwatched(tensors_in((outputs, inputs), {})):
        return func(outputs, *args, inputs=inputs, **options)


def _grad(func: Function, outputs: Any, inputs: Any, *args: Any, **options: Any) -> Any:
    """For a shard, the gradient is averaged and sharded, as its `.grad` would be."""
    given = list(inputs.values() if isinstance(inputs, dict) else inputs)
    edges = [_edges(each) for each in given]
    fills = options.pop("materialize_grads", False)
    may_miss, options["allow_unused"] = options.get("allow_unused") or fills, True
    flat = [edge for own in edges for edge in own]
    with _unwatched(tensors_in((outputs, flat), {})):
        found = iter(func(outputs, flat, *args, **options))
    results = []
    for tensor, own in zip(given, edges, strict=True):
        result, *of_leaves = (next(found) for _ in own)
        slot = _slot_of(tensor)
        with _compat.quick_attributes():
            if slot is not None and of_leaves and (bucket := bucket_of(slot)) is not None:
                term = bucket.reduce_alone(slot, [each for each in of_leaves if each is not None])
                result = term if result is None else result if term is None else result + term
            if result is None and not may_miss:
                raise RuntimeError(
                    f"{'an input' if slot is None else slot.name} appears to not have been used in "
                    "the graph; set allow_unused=True if this is the desired behavior"
                )
            if result is None and fills:
                result = torch.zeros_like(tensor, requires_grad=bool(options.get("create_graph")))
        if slot is not None and isinstance(result, DTensor):
            _follow(result, slot.watch)
        results.append(result)
    return dict(zip(inputs, results, strict=True)) if isinstance(inputs, dict) else tuple(results)


# ---- Copying


@contextlib.contextmanager
def _unwatched(tensors: list[Tensor]) -> Iterator[None]:
    taken = [(each, vars(each).pop(KEY)) for each in tensors if watch_of(each)]
    try:
        yield
    finally:
        for tensor, watch in taken:
            vars(tensor)[KEY] = watch


def _copy(func: Function, tensor: Tensor, argument: Any) -> Any:
    """Pickles and deep copies have no trace of fsdpc."""
    if not isinstance(tensor, DTensor):
        return func(_read(Tensor.clone, kind_of(Tensor.clone), (tensor,), {}).detach(), argument)
    own = vars(tensor)
    tensor.__dict__ = {key: value for key, value in own.items() if key != KEY}
    try:
        return func(tensor, argument)
    finally:
        tensor.__dict__ = own


def _after_swap(tensor: Tensor, former: Tensor) -> None:
    """`former` has what `tensor` held. If that is a shard, it stays the same parameter."""
    if (slot := _slot_of(former)) is not None and slot.shard is tensor:
        vars(tensor).update({**vars(former), **vars(tensor), KEY: slot.watch})
        overrides.share_hooks(former, tensor)
        if (bucket := bucket_of(slot)) is not None:
            bucket.shards.is_outdated = True
            bucket.doubt()


_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_COPYING = {Tensor.__reduce_ex__, Tensor.__deepcopy__}
_ROUTES: dict[Any, Function] = {Tensor.register_hook: _register_hook}
_ROUTES |= dict.fromkeys([_GET_DATA, Tensor.detach, torch.detach], _alias)
_ROUTES |= dict.fromkeys(members(["data"], "__set__"), _assign)
_ROUTES |= dict.fromkeys(members(["grad"], "__set__"), _set_gradient)
_ROUTES |= dict.fromkeys(members(["grad"], "__delete__"), _set_gradient)
_ROUTES |= dict.fromkeys(_COPYING, _copy)
_OF_THE_SHARD = (
    members([*_GRADIENT_STATE, "requires_grad_"])
    | members(["register_hook", "register_post_accumulate_grad_hook"])
    | members(_GRADIENT_STATE, "__set__")
    | members(["grad"], "__delete__")
)


def watched(slot: Slot) -> Slot:
    """Every new slot must pass through here."""
    slot.watch, slot.loan = Watch(weakref.ref(slot)), Loan(weakref.ref(slot))
    _start_watching()
    return slot


@functools.cache
def _start_watching() -> None:
    overrides.ask_instances()
    overrides.after_swaps(_after_swap)
    overrides.route_method("full_tensor", _full_tensor)
    overrides.route_method("to_local", _to_local)
    overrides.route_method("redistribute", _redistribute)
