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

from fsdpc import _C, _compat
from fsdpc._compat import dtensors
from fsdpc._params import wholes
from fsdpc._params.bucket import Bucket
from fsdpc._params.leaves import leaf
from fsdpc._params.storage import Memory
from fsdpc._params.subclasses import SubclassBucket
from fsdpc._units.optimizer_hooks import whole_buckets
from fsdpc._units.tree import sharded_units
from fsdpc._units.unit import Unit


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
        buckets = [bucket for unit in (units if write_back else entered) for bucket in unit.buckets]
        versions = [_versions(bucket) for bucket in buckets]
        if write_back:
            refuse = functools.partial(_refuse_step, buckets)
            stack.enter_context(register_optimizer_step_pre_hook(refuse))
        yield model
        if write_back is False:
            return
        with _compat.quick_attributes():
            for bucket, before in zip(buckets, versions, strict=True):
                _follow_settings(bucket, before)
            if write_back:
                for bucket in buckets:
                    _check_fit(bucket)
                for bucket in buckets:
                    _write_back(bucket)
            else:
                pairs = zip(buckets, versions, strict=True)
                edits = [_edits(bucket, before, mixed_precision) for bucket, before in pairs]
                for bucket, indices in zip(buckets, edits, strict=True):
                    _keep(bucket, indices, mixed_precision)


@contextlib.contextmanager
def _suspended(unit: Unit, casts: bool, copies: dict[int, nn.Parameter]) -> Iterator[None]:
    """The unit's own gathered copy, which a backward may be waiting for, is left alone."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(unit.suspended(casts))
        for bucket in unit.buckets:
            shards = bucket.shards
            stack.enter_context(bucket.front.aside())
            stand_ins = []
            for i, values in enumerate(_gather(bucket, casts)):
                refuse = functools.partial(_refuse_backward, shards.names[i])
                param = leaf(values, shards.layout.parallel[i], refuse)
                param.requires_grad = shards.trainable[i]
                stand_ins.append(copies.setdefault(id(shards.params[i]), param))
            for tied, stand_in in zip(shards.slots_of, stand_ins, strict=True):
                tied[0].rebind(tied[0].shard, stand_in)  # so that an optimizer of them is refused
            stack.enter_context(shards.replaced_by(stand_ins))
            whole_buckets.append(bucket)
            stack.callback(whole_buckets.remove, bucket)
        yield


@torch.inference_mode(False)
@torch.no_grad()
def _gather(bucket: Bucket, casts: bool, apart: bool = True) -> list[torch.Tensor]:
    """With `apart`, each in a storage of its own, since savers take a shared one for a tie."""
    shards = bucket.shards
    shards.refresh()
    shards.check_place(bucket.name)
    if isinstance(bucket, SubclassBucket):  # whose shards only their class can read
        return [_whole_by_torch(bucket, i) for i in range(len(shards.params))]
    bucket.connect()
    core = bucket.new_core(bucket.policy if casts else None)
    core.steps, core.undone = bucket.unit().steps, bucket.unit().undone
    layout = shards.plan(core, casts)
    memory = Memory(layout, bucket.data.device)
    shards.adopt(shards.locals(), core)
    core.gather(_C.GATHER_FOR_USER, memory.flat)
    return [view.clone() if apart else view for view in memory.views]


def _whole_by_torch(bucket: Bucket, index: int) -> torch.Tensor:
    param, parallel = bucket.shards.params[index].detach(), bucket.shards.layout.parallel[index]
    if parallel is not None and not (parallel.annotation and parallel.annotation.is_whole):
        raise NotImplementedError(
            f"gathered cannot serve {bucket.shards.names[index]}, a tensor subclass that is also "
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
def _refuse_step(buckets: list[Bucket], optimizer: torch.optim.Optimizer, *_: object) -> None:
    stepped = {id(param) for own in optimizer.param_groups for param in own["params"]}
    for bucket in buckets:
        if any(id(shard) in stepped for shard in bucket.shards.params):
            raise RuntimeError(
                f"write_back would undo this optimizer step on {bucket.name}; take the step "
                "outside fsdpc.gathered"
            )


def _held(bucket: Bucket) -> list[torch.Tensor | None]:
    """What the modules have in the place of each shard."""
    return [tied[0].table.get(tied[0].key) for tied in bucket.shards.slots_of]


class _Version(NamedTuple):
    """Of a parameter, when the block began."""

    shard: tuple[int, int, int]
    whole: torch.Tensor | None
    counter: int
    dtype: torch.dtype | None
    is_trainable: bool


def _versions(bucket: Bucket) -> list[_Version]:
    return [
        _Version(bucket.front.stamp(i), p, _counter(p), getattr(p, "dtype", None), _trains(p))
        for i, p in enumerate(_held(bucket))
    ]


def _counter(param: torch.Tensor | None) -> int:
    return 0 if param is None or param.is_inference() else _compat.version(param)


def _trains(param: torch.Tensor | None) -> bool:
    return param is not None and param.requires_grad


def _follow_settings(bucket: Bucket, before: list[_Version]) -> None:
    for shard, whole, old in zip(bucket.shards.params, _held(bucket), before, strict=True):
        if whole is not None and whole.requires_grad != old.is_trainable:
            shard.requires_grad = whole.requires_grad
        if whole is not None and whole is old.whole:
            hung = {k: v for k, v in vars(whole).items() if not k.startswith("_")}
            vars(shard).update(hung)
            for hook in (_compat.hooks_of(whole) or {}).values():
                shard.register_hook(hook)
                bucket.expect_hooks()


def _edits(bucket: Bucket, before: list[_Version], casts: bool) -> list[int]:
    """Collective. The parameters that any rank has changed, other than by a cast or a move.

    Only the values show a write through `.data`, so they are gathered once more.
    """
    shards, edited, unfit = bucket.shards, [], []
    if bucket.comm.peers.is_fake:
        return []
    originals = _gather(bucket, casts, apart=False)
    for i, (whole, old, original) in enumerate(zip(_held(bucket), before, originals, strict=True)):
        counts = shards.slots_of[i][0].has_shard
        fits = not counts or _misfit(bucket, i, whole) is None
        if whole is None or not (counts and fits) or whole.is_meta:
            changed = False
        elif bucket.front.stamp(i) != old.shard:  # as by an optimizer
            changed = whole is not old.whole or _counter(whole) != old.counter
            fits = not changed
        else:
            changed = _differ(_local(whole).detach(), original)
        edited.append(changed)
        unfit.append(not fits)
    found = bucket.on_any_rank(edited + unfit, "leaving fsdpc.gathered")
    for i in itertools.compress(range(len(unfit)), found[len(edited) :]):
        cause = _misfit(bucket, i, _held(bucket)[i]) or (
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
    return not torch.equal(wholes.bits(values), wholes.bits(original.to(values)))


@torch.no_grad()
def _keep(bucket: Bucket, indices: list[int], casts: bool) -> None:
    held = _held(bucket)
    for i in indices:
        slot, whole = bucket.shards.slots_of[i][0], held[i]
        assert whole is not None
        if isinstance(bucket, SubclassBucket):
            _write_one(bucket, i, whole)
        else:
            dtype = bucket.compute_dtype(slot) if casts else slot.shard.dtype
            wholes.merge(
                _local(whole).detach().to(bucket.data.device, dtype),
                slot,
                bucket.comm.peers.is_fake,
            )
    if indices:
        bucket.reshard(False)


def _misfit(bucket: Bucket, index: int, whole: torch.Tensor | None) -> str | None:
    """Why a shard cannot take this value."""
    shards = bucket.shards
    name, shard, parallel = shards.names[index], shards.params[index], shards.layout.parallel[index]
    if whole is None:
        return f"{name} cannot be removed here; remove it before fully_shard"
    shape = shard.shape
    if parallel is not None and parallel.annotation is not None:
        shape, parallel = parallel.local_shape, None
    if whole.shape != shape:
        return (
            f"{name} cannot change its shape, from {tuple(shape)} to {tuple(whole.shape)}; "
            "resize it before fully_shard"
        )
    placements = whole.placements if isinstance(whole, DTensor) else None
    if placements != (None if parallel is None else parallel.placements):
        kind = "a plain tensor" if parallel is None else f"placed {parallel.placements}"
        return f"{name} must stay {kind}; copy the new values into it"
    return None


def _with_shards(bucket: Bucket) -> Iterator[tuple[int, Any]]:
    return (
        pair for pair in enumerate(_held(bucket)) if bucket.shards.slots_of[pair[0]][0].has_shard
    )


def _check_fit(bucket: Bucket) -> None:
    for i, whole in _with_shards(bucket):
        if (cause := _misfit(bucket, i, whole)) is not None:
            raise ValueError(cause)


def _write_back(bucket: Bucket) -> None:
    for i, whole in _with_shards(bucket):
        _write_one(bucket, i, whole)
    bucket.reshard(False)


@torch.no_grad()
def _write_one(bucket: Bucket, index: int, whole: torch.Tensor) -> None:
    shards, data = bucket.shards, bucket.data
    shard = shards.params[index]
    local = _local(whole).detach().to(data.device, shard.dtype).contiguous()
    for ranks in reversed(data.groups):
        if ranks.size() > 1 and local.numel():
            dist.broadcast(local.view(-1).view(torch.uint8), group=ranks, group_src=0)
    dtensors.local_of(shard).copy_(shards.shardings[index].rows_of(local))
    torch.autograd.graph.increment_version(shard)
