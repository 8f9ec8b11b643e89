"""`gathered`: a sharded model as a plain one, for a while."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdpc import _C, _compat, _values
from fsdpc._compat import dtensors
from fsdpc._extended import ExtendedGroup
from fsdpc._gathered import Memory
from fsdpc._group import Group
from fsdpc._leaves import leaf
from fsdpc._optimizers import whole_groups
from fsdpc._tree import sharded_units
from fsdpc._unit import Unit


@contextlib.contextmanager
def gathered(
    model: nn.Module, *, write_back: bool | None = None, mixed_precision: bool = False
) -> Iterator[nn.Module]:
    """Give a sharded model, or a part of one, its whole parameters as plain tensors.

    Every rank must enter, and each unit is gathered once. Inside, nothing communicates, so the
    ranks may do different things. It is not for training: a backward raises.

    Args:
        model: Any module that holds sharded parameters. The units that own them are gathered whole.
        write_back: What the shards take at the end, unless the block raises. By default, whatever
            any rank has changed; every rank must then leave together too. With True, the first
            rank's values of every parameter. With False, nothing.
        mixed_precision: Whether the policies apply, as in training. By default the parameters have
            their master dtypes, and nothing is cast.

    Example::

        with fsdpc.gathered(model):
            if dist.get_rank() == 0:
                model.save_pretrained("checkpoint")
    """
    if write_back and mixed_precision:
        raise ValueError("write_back would round the shards; it needs mixed_precision=False")
    units = sharded_units(model, "gathered")
    for unit in units:
        if unit.in_forward or _compat.in_backward():
            raise RuntimeError(f"{unit.name} is in a forward or a backward; call gathered outside")
        if unit.is_suspended and unit.casts != mixed_precision:
            raise ValueError(f"{unit.name} is already gathered, with mixed_precision={unit.casts}")

    with contextlib.ExitStack() as stack:
        copies: dict[int, nn.Parameter] = {}  # by shard, which tied units share
        entered = [unit for unit in units if not unit.is_suspended]
        for unit in entered:
            stack.enter_context(_suspended(unit, mixed_precision, copies))
        stack.enter_context(_compat.unmanaged(model))
        groups = [group for unit in (units if write_back else entered) for group in unit.groups]
        versions = [_versions(group) for group in groups]
        if write_back:
            refuse = functools.partial(_refuse_step, groups)
            stack.enter_context(register_optimizer_step_pre_hook(refuse))
        yield model
        if write_back is False:
            return
        with _compat.quick_attributes():
            for group, before in zip(groups, versions, strict=True):
                _follow_settings(group, before)
            if write_back:
                for group in groups:
                    _check_fit(group)
                for group in groups:
                    _write_back(group)
            else:
                pairs = zip(groups, versions, strict=True)
                edits = [_edits(group, before, mixed_precision) for group, before in pairs]
                for group, indices in zip(groups, edits, strict=True):
                    _keep(group, indices, mixed_precision)


@contextlib.contextmanager
def _suspended(unit: Unit, casts: bool, copies: dict[int, nn.Parameter]) -> Iterator[None]:
    """The unit's own gathered copy, which a backward may be waiting for, is left alone."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(unit.suspended(casts))
        for group in unit.groups:
            shards = group.shards
            stack.enter_context(group.front.aside())
            stand_ins = []
            for i, values in enumerate(_gather(group, casts)):
                refuse = functools.partial(_refuse_backward, shards.names[i])
                param = leaf(values, shards.layout.parallel[i], refuse)
                param.requires_grad = shards.trainable[i]
                stand_ins.append(copies.setdefault(id(shards.params[i]), param))
            for tied, stand_in in zip(shards.slots_of, stand_ins, strict=True):
                tied[0].rebind(tied[0].shard, stand_in)  # so that an optimizer of them is refused
            stack.enter_context(shards.replaced_by(stand_ins))
            whole_groups.append(group)
            stack.callback(whole_groups.remove, group)
        yield


@torch.inference_mode(False)
@torch.no_grad()
def _gather(group: Group, casts: bool, apart: bool = True) -> list[torch.Tensor]:
    """With `apart`, each in a storage of its own, since savers take a shared one for a tie."""
    shards = group.shards
    shards.refresh()
    shards.check_place(group.name)
    if isinstance(group, ExtendedGroup):  # whose shards only their class can read
        return [_whole_by_torch(group, i) for i in range(len(shards.params))]
    group.connect()
    core = group.new_core(group.policy if casts else None)
    layout = shards.plan(core, casts)
    memory = Memory(layout, group.data.device)
    shards.adopt(shards.locals(), core)
    core.gather(_C.GATHER_FOR_USER, memory.flat)
    return [view.clone() if apart else view for view in memory.views]


def _whole_by_torch(group: Group, index: int) -> torch.Tensor:
    param, parallel = group.shards.params[index].detach(), group.shards.layout.parallel[index]
    if parallel is not None:
        raise NotImplementedError(
            f"gathered cannot serve {group.shards.names[index]}, a tensor subclass that is also "
            "tensor-parallel; use unshard()"
        )
    assert isinstance(param, DTensor)
    return param.full_tensor()


def _refuse_backward(name: str, _: torch.Tensor) -> None:
    raise RuntimeError(
        f"the gradient of {name} would be lost, because its forward ran inside fsdpc.gathered; "
        "train outside that block"
    )


@_compat.hide_from_compiler
def _refuse_step(groups: list[Group], optimizer: torch.optim.Optimizer, *_: object) -> None:
    stepped = {id(param) for own in optimizer.param_groups for param in own["params"]}
    for group in groups:
        if any(id(shard) in stepped for shard in group.shards.params):
            raise RuntimeError(
                f"write_back would undo this optimizer step on {group.name}; take the step outside "
                "fsdpc.gathered"
            )


def _held(group: Group) -> list[torch.Tensor | None]:
    """What the modules have in the place of each shard."""
    return [tied[0].table.get(tied[0].key) for tied in group.shards.slots_of]


class _Version(NamedTuple):
    """Of a parameter, when the block began."""

    shard: tuple[int, int, int]
    whole: torch.Tensor | None
    counter: int
    dtype: torch.dtype | None
    is_trainable: bool


def _versions(group: Group) -> list[_Version]:
    return [
        _Version(group.front.stamp(i), p, _counter(p), getattr(p, "dtype", None), _trains(p))
        for i, p in enumerate(_held(group))
    ]


def _counter(param: torch.Tensor | None) -> int:
    return 0 if param is None or param.is_inference() else _compat.version(param)


def _trains(param: torch.Tensor | None) -> bool:
    return param is not None and param.requires_grad


def _follow_settings(group: Group, before: list[_Version]) -> None:
    for shard, whole, old in zip(group.shards.params, _held(group), before, strict=True):
        if whole is not None and whole.requires_grad != old.is_trainable:
            shard.requires_grad = whole.requires_grad
        if whole is not None and whole is old.whole:
            hung = {k: v for k, v in vars(whole).items() if not k.startswith("_")}
            vars(shard).update(hung)
            for hook in (_compat.hooks_of(whole) or {}).values():
                shard.register_hook(hook)
                group.shards.is_hooked = True


def _edits(group: Group, before: list[_Version], casts: bool) -> list[int]:
    """Collective. The parameters that any rank has changed, other than by a cast or a move.

    Only the values show a write through `.data`, so they are gathered once more.
    """
    shards, edited, unfit = group.shards, [], []
    if group.ranks.peers.is_fake:
        return []
    originals = _gather(group, casts, apart=False)
    for i, (whole, old, original) in enumerate(zip(_held(group), before, originals, strict=True)):
        counts = shards.slots_of[i][0].has_shard
        fits = not counts or _misfit(group, i, whole) is None
        if whole is None or not (counts and fits) or whole.is_meta:
            changed = False
        elif group.front.stamp(i) != old.shard:  # as by an optimizer
            changed = whole is not old.whole or _counter(whole) != old.counter
            fits = not changed
        else:
            changed = _differ(_local(whole).detach(), original)
        edited.append(changed)
        unfit.append(not fits)
    found = group.on_any_rank(edited + unfit, "leaving fsdpc.gathered")
    for i in itertools.compress(range(len(unfit)), found[len(edited) :]):
        cause = _misfit(group, i, _held(group)[i]) or (
            f"{shards.names[i]} has changes that its shards cannot take, or its shards were "
            "written too"
        )
        raise ValueError(f"{cause}; to drop the changes, pass write_back=False")
    return list(itertools.compress(range(len(edited)), found))


def _local(whole: torch.Tensor) -> torch.Tensor:
    return dtensors.local_of(whole) if isinstance(whole, DTensor) else whole


def _differ(values: torch.Tensor, original: torch.Tensor) -> bool:
    if type(values) is not torch.Tensor or type(original) is not torch.Tensor:
        return not torch.equal(values.to(original.device), original.to(values.dtype))
    return not torch.equal(_values.bits(values), _values.bits(original.to(values)))


@torch.no_grad()
def _keep(group: Group, indices: list[int], casts: bool) -> None:
    held = _held(group)
    for i in indices:
        slot, whole = group.shards.slots_of[i][0], held[i]
        assert whole is not None
        if isinstance(group, ExtendedGroup):
            _write_one(group, i, whole)
        else:
            dtype = group.compute_dtype(slot) if casts else slot.shard.dtype
            _values.merge(_local(whole).detach().to(group.data.device, dtype), slot, group)
    if indices:
        group.reshard()


def _misfit(group: Group, index: int, whole: torch.Tensor | None) -> str | None:
    """Why a shard cannot take this value."""
    shards = group.shards
    name, shard, parallel = shards.names[index], shards.params[index], shards.layout.parallel[index]
    if whole is None:
        return f"{name} cannot be removed here; remove it before fully_shard"
    if whole.shape != shard.shape:
        return (
            f"{name} cannot change its shape, from {tuple(shard.shape)} to {tuple(whole.shape)}; "
            "resize it before fully_shard"
        )
    placements = whole.placements if isinstance(whole, DTensor) else None
    if placements != (None if parallel is None else parallel.placements):
        kind = "a plain tensor" if parallel is None else f"placed {parallel.placements}"
        return f"{name} must stay {kind}; copy the new values into it"
    return None


def _with_shards(group: Group) -> Iterator[tuple[int, Any]]:
    return (pair for pair in enumerate(_held(group)) if group.shards.slots_of[pair[0]][0].has_shard)


def _check_fit(group: Group) -> None:
    for i, whole in _with_shards(group):
        if (cause := _misfit(group, i, whole)) is not None:
            raise ValueError(cause)


def _write_back(group: Group) -> None:
    for i, whole in _with_shards(group):
        _write_one(group, i, whole)
    group.reshard()


@torch.no_grad()
def _write_one(group: Group, index: int, whole: torch.Tensor) -> None:
    shards, data = group.shards, group.data
    shard = shards.params[index]
    local = _local(whole).detach().to(data.device, shard.dtype).contiguous()
    for ranks in reversed(data.groups):
        if ranks.size() > 1 and local.numel():
            dist.broadcast(local.view(-1).view(torch.uint8), group=ranks, group_src=0)
    dtensors.local_of(shard).copy_(shards.shardings[index].rows_of(local))
    torch.autograd.graph.increment_version(shard)
