"""Parameters that join a model after `fully_shard`. They stay whole, and train as under DDP."""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook

from fsdpc import _C, _compat
from fsdpc._compat import dtensors, overrides
from fsdpc._params import wholes
from fsdpc._params.bucket import Bucket
from fsdpc._params.slots import UNIT, slots_of
from fsdpc._units.unit import Unit

IGNORED = "_fsdpc_ignored"  # on a module: the names of its `ignored_params`
_CENSUS = "_fsdpc_census"


class _Census:
    """A model's strays, and a quick way to tell that nothing has joined it since.

    The root module holds this, since what a unit holds lives as long as any of its graphs.
    """

    def __init__(self, root: nn.Module, unit: Unit) -> None:
        self._tables: list[dict[str, Any]] = []
        self._open: list[dict[str, Any]] = []  # in which a replacement would go unnoticed
        self.strays = list(self._visit(root, "", unit, set()))
        self._signature = self._sign()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None

    def _sign(self) -> list[int]:
        held = itertools.chain.from_iterable(map(dict.values, self._open))
        return [sum(map(len, self._tables)), *map(id, held)]

    def holds(self) -> bool:
        return self._sign() == self._signature

    def _visit(
        self, module: nn.Module, path: str, unit: Unit, seen: set[int]
    ) -> Iterator[tuple[str, nn.Parameter, Unit]]:
        own = vars(module).get(UNIT)
        is_torchs = own is None and isinstance(module, torch.distributed.fsdp.FSDPModule)
        if id(module) in seen or is_torchs or _compat.is_replicated(module):
            return
        seen.add(id(module))
        params, children = _compat.parameter_table(module), _compat.module_table(module)
        known = {slot.key for slot in slots_of(module)}
        if isinstance(params, dict) and isinstance(children, dict):  # unlike TorchScript's
            self._tables += params, children
            self._open += [children] * bool(children) + [params] * bool(params.keys() - known)
        known.update(vars(module).get(IGNORED, ()))
        for key, param in params.items():
            if key not in known and param is not None and id(param) not in seen:
                seen.add(id(param))
                if not overrides.watch_of(param):
                    yield path + key, param, own or unit
        for name, child in module.named_children():
            yield from self._visit(child, f"{path}{name}.", own or unit, seen)


def _strays_of(root: Unit) -> Iterator[tuple[str, nn.Parameter, Unit]]:
    for module in root.modules():
        census = vars(module).get(_CENSUS)
        if census is None or not census.holds():
            census = vars(module)[_CENSUS] = _Census(module, root)
        for name, param, unit in census.strays:
            trains = param.requires_grad and not nn.parameter.is_lazy(param)
            if trains and _is_copied(param, unit.buckets[0]):
                yield name, param, unit


def expect_strays(root: Unit) -> None:
    """After a forward without a graph, a backward may reach them and no unit."""
    for _, param, unit in _strays_of(root):
        _hook_once(param, _on_gradient, unit)


def _hook_once(param: nn.Parameter, function: Any, owner: Any) -> bool:
    hooks = (_compat.hooks_of(param) or {}).values()
    if is_new := not any(getattr(hook, "func", None) is function for hook in hooks):
        param.register_hook(unserializable_hook(functools.partial(function, weakref.ref(owner))))
    return is_new


def _on_gradient(reference: weakref.ref[Unit], gradient: torch.Tensor | None) -> None:
    if (unit := reference()) is not None:
        unit.model.join_backward()


def average_strays(root: Unit) -> bool:
    """Collective, if any trains. Returns whether some wait for a backward with sync."""
    waiting = False
    for name, param, unit in _strays_of(root):
        if unit.options.sync:
            _average(name, param, unit.buckets[0])
        waiting |= not unit.options.sync
    return waiting


def _is_copied(param: torch.Tensor, bucket: Bucket) -> bool:
    """Whether the data-parallel ranks all hold the same part of it."""
    if not isinstance(param, DTensor):
        return True
    ours, mesh = set(bucket.data.mesh.mesh.flatten().tolist()), param.device_mesh
    return all(
        placement.is_replicate()
        or len(ours.intersection(dist.get_process_group_ranks(mesh.get_group(dim)))) == 1
        for dim, placement in enumerate(param.placements)
    )


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return dtensors.local_of(tensor) if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def _average(name: str, param: nn.Parameter, bucket: Bucket) -> None:
    """The mean of `.grad` leaves what earlier backwards have put there as it is."""
    what = f"{name} was added after fully_shard, so averaging its gradient"
    [used] = bucket.on_any_rank([param.grad is not None], what)
    if _hook_once(param, _scale, bucket):
        _check_equal(name, param, bucket)
        if param.grad is not None:
            param.grad *= bucket.scale
    if used:
        if param.grad is None:
            param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
        elif param.grad.is_sparse:
            param.grad = param.grad.to_dense()
        local = _local(param.grad)
        local.copy_(wholes.averaged(local.to(bucket.data.device), bucket.data.groups, 1.0))


def _scale(reference: weakref.ref[Bucket], gradient: torch.Tensor | None) -> torch.Tensor | None:
    bucket = reference()
    return (
        None if gradient is None or bucket is None or bucket.scale == 1 else gradient * bucket.scale
    )


def _check_equal(name: str, param: nn.Parameter, bucket: Bucket) -> None:
    values = wholes.bits(_local(param).detach().cpu()).numpy()
    digest, differs = hashlib.sha256(values.data).digest(), False
    for comm in bucket.all_comms():
        differs |= comm.peers.exchange(_C.SETUP_LANE, digest, True) != digest * comm.world
    if bucket.on_any_rank([differs], f"comparing {name}")[0]:
        raise RuntimeError(
            f"{name} was added after fully_shard, and has different values on different ranks. "
            "Create it with one seed on every rank, and best call fully_shard on its module; to "
            "keep it each rank's own, add it first and name it in ignored_params"
        )
