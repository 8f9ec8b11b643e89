"""`fully_shard`: checks its arguments, and finds the parameters that the new unit claims."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import torch
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

from fsdpc import _compat, _resume, _state_dict
from fsdpc._comm.mesh import DataMesh, data_mesh, default_mesh
from fsdpc._compat import clipping, fsdp2
from fsdpc._module import FSDPModule, add_methods
from fsdpc._params.bucket import Options, bucket_of
from fsdpc._params.leaves import slot_of_leaf
from fsdpc._params.sharding import sharding_of
from fsdpc._params.slots import UNIT, Slot, owner_of, successor_of
from fsdpc._params.watch import watched
from fsdpc._policy import MixedPrecisionPolicy, check_policy, override_of
from fsdpc._units import buffers, detours, fsdp2_state, optimizer_hooks
from fsdpc._units.model import link
from fsdpc._units.roots import roots_beside
from fsdpc._units.strays import IGNORED
from fsdpc._units.unit import Unit


@overload
def fully_shard(module: nn.Module, **options: Any) -> FSDPModule: ...
@overload
def fully_shard(module: Sequence[nn.Module], **options: Any) -> list[FSDPModule]: ...
def fully_shard(  # type: ignore[misc]
    module: nn.Module | Sequence[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: torch.distributed.fsdp.MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> Any:
    """Shard a module's parameters over the ranks, in place, and return the module.

    The parameters that no earlier call has claimed become one unit. A unit is gathered for its
    forward and its backward, and its gradients are averaged into the shards. Call this on the
    blocks first and on the whole model last, then build the optimizer.

    Args:
        module: The module, or a list of modules that form one unit. Its parameters become DTensors.
        mesh: The ranks to shard over; by default all of them. A 2-D mesh replicates on its first
            dimension and shards on its second.
        reshard_after_forward: Whether to free the gathered parameters between forward and
            backward. None means yes, but for the root. A number that divides the shard group
            keeps one copy among so many neighbouring ranks, so that backward gathers among those.
        shard_placement_fn: Gives, for a parameter, the `Shard(dim)` to cut it by, a
            `ShardPlacementResult` with a mesh of its own, or None for its first dimension.
        mp_policy: The dtypes to compute and reduce in.
        offload_policy: With `CPUOffloadPolicy`, shards and their gradients stay in host memory.
        ignored_params: Parameters to leave alone: not sharded, not cast and not averaged.
        dp_mesh_dims: Names the data-parallel dimensions of `mesh`, for parameters that are DTensors
            on all of it or have `spmd_types` annotations.

    Example::

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for block in model.blocks:
            fully_shard(block, mp_policy=policy)
        fully_shard(model, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters())
    """
    modules = _outermost(module)
    check_policy(mp_policy)
    if not isinstance(offload_policy, OffloadPolicy | None):
        raise TypeError(f"offload_policy must be an OffloadPolicy, not {offload_policy!r}")
    if shard_placement_fn is not None and not callable(shard_placement_fn):
        raise TypeError(f"shard_placement_fn must be a function, not {shard_placement_fn!r}")
    ignored = _ids_of(ignored_params)
    data = data_mesh(default_mesh() if mesh is None else mesh, dp_mesh_dims)
    _check_reshard(reshard_after_forward, data)
    offload = offload_policy if isinstance(offload_policy, CPUOffloadPolicy) else None
    options = Options(mp_policy, offload, reshard_after_forward)

    seen: set[int] = set()
    managed = [
        pair
        for i, root in enumerate(modules)
        for pair in _managed_modules(root, f"{i}." if len(modules) > 1 else "", seen)
    ]
    claimed = _claim(managed, ignored, data, options, shard_placement_fn)
    unit = Unit(modules, list(claimed), data, options)

    # Nothing has touched the model so far.
    for slot, original in claimed.items():
        slot.take_over(original)
    for _, submodule in managed:
        _compat.mark_as_managed(submodule)
        for key, param in _compat.parameter_table(submodule).items() if ignored else ():
            if id(param) in ignored:
                vars(submodule).setdefault(IGNORED, set()).add(key)
        for buffer in submodule.buffers(recurse=False):
            if buffer.device != data.device and not buffer.is_meta:
                buffer.data = buffer.to(data.device)
    for holder in {id(slot.module()): slot.module() for slot in claimed}.values():
        assert holder is not None
        _state_dict.register_hooks(holder)
    for root in modules:
        _attach(root, unit)
        buffers.adopt(root)
    roots_beside(unit).add(unit)
    link(unit)
    optimizer_hooks.register_hooks()
    _resume.register_hooks()
    detours.scout_backwards()
    clipping.mend_the_inf_norm()
    fsdp2_state.follow_split_backwards()
    return module


fully_shard.state = fsdp2.state_of  # type: ignore[attr-defined]


def _attach(module: nn.Module, unit: Unit) -> None:
    add_methods(module)
    vars(module)[UNIT] = unit
    fsdp2.register_state(module, fsdp2_state.State(unit))
    _compat.mark_as_sharded(module)
    module.register_forward_pre_hook(unit.before_forward, prepend=True, with_kwargs=True)
    module.register_forward_hook(unit.after_forward)
    module.register_forward_hook(unit.close_call, always_call=True)


def _outermost(argument: object) -> list[nn.Module]:
    """The modules that were passed, less those that lie inside another of them."""
    modules: list[Any] = list(argument) if isinstance(argument, list | tuple) else [argument]
    if not modules:
        raise ValueError("fully_shard needs at least one module")
    for module in modules:
        _check_module(module)
    if len(modules) == 1:
        return modules
    inner = {id(sub) for module in modules for sub in module.modules() if sub is not module}
    return [module for module in dict.fromkeys(modules) if id(module) not in inner]


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"fully_shard takes an nn.Module, not {type(module).__name__}")
    name = type(module).__name__
    if isinstance(module, torch.distributed.fsdp.FSDPModule):
        raise ValueError(f"{name} is already sharded; call fully_shard once for each module")
    if _compat.is_replicated(module):
        raise ValueError(f"{name} is under torch's replicate(), so it cannot also be sharded")
    containers = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict
    if isinstance(module, containers) and type(module).forward is nn.Module.forward:
        raise ValueError(
            f"{name} is a container with no forward, so nothing would gather its parameters; "
            "shard its elements, or the module that calls them"
        )


def _check_reshard(value: bool | int | None, data: DataMesh) -> None:
    if value is not None and not isinstance(value, int):
        raise ValueError(f"reshard_after_forward must be a bool, an int or None, not {value!r}")
    if value is not None and not isinstance(value, bool) and (value < 1 or data.world % value):
        raise ValueError(
            f"reshard_after_forward={value} must divide the size of the shard group, which is "
            f"{data.world}"
        )


def _ids_of(ignored_params: Iterable[nn.Parameter] | None) -> set[int]:
    params = [] if ignored_params is None else list(ignored_params)
    if isinstance(ignored_params, torch.Tensor) or not all(
        isinstance(param, torch.Tensor) for param in params
    ):
        raise TypeError("ignored_params must be a set of nn.Parameter")
    return {id(param) for param in params}


def _managed_modules(
    module: nn.Module, path: str, seen: set[int]
) -> Iterator[tuple[str, nn.Module]]:
    """A module and those below it, up to other units, with their parameters' prefixes."""
    seen.add(id(module))
    yield path, module
    for name, child in module.named_children():
        is_unit = isinstance(child, torch.distributed.fsdp.FSDPModule)
        if id(child) not in seen and not is_unit and not _compat.is_replicated(child):
            yield from _managed_modules(child, f"{path}{name}.", seen)


def _claim(
    managed: list[tuple[str, nn.Module]],
    ignored: set[int],
    data: DataMesh,
    options: Options,
    placement_fn: Any,
) -> dict[Slot, torch.Tensor]:
    """A slot, with its shard, for each parameter; and what the slot holds now."""
    claimed: dict[Slot, torch.Tensor] = {}
    first: dict[int, Slot] = {}
    encloses = functools.cache(functools.partial(_encloses, managed[0][1]))
    for path, module in managed:
        for key, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if id(param) in ignored:
                continue
            name = path + key
            if nn.parameter.is_lazy(param):
                raise ValueError(
                    f"{name} is uninitialised; run the lazy module once before fully_shard"
                )
            if (twin := first.get(id(param))) is not None:
                slot = Slot(name, module, key, twin.sharding, twin.dtype)
                slot.shard, slot.is_borrowed = twin.shard, twin.is_borrowed
            elif (owner := _owner(param, name, encloses, data)) is not None:
                slot = Slot(name, module, key, owner.sharding, owner.dtype)
                slot.shard, slot.is_borrowed = owner.shard, True
            else:
                sharding = sharding_of(param, name, data, placement_fn)
                _check_reshard(options.reshard_after_forward, sharding.data)
                slot = Slot(name, module, key, sharding, override_of(options.policy, param, name))
                home = data.device if options.offload is None else torch.device("cpu")
                slot.shard = sharding.cut(param, home, copy=options.offload is not None)
            first.setdefault(id(param), slot)
            claimed[watched(slot)] = param
    return claimed


def _encloses(module: nn.Module, unit: Unit) -> bool:
    return any(module is inner for outer in unit.modules() for inner in outer.modules())


def _owner(
    param: torch.Tensor, name: str, encloses: Callable[[Unit], bool], data: DataMesh
) -> Slot | None:
    """The slot of an earlier unit to which this parameter is tied."""
    owner = owner_of(param) or successor_of(param) or slot_of_leaf(param)
    bucket = None if owner is None else bucket_of(owner)
    unit = None if bucket is None else bucket.unit()
    if owner is None or unit is None:
        return None
    if encloses(unit):
        raise ValueError(
            f"{name} is already sharded, as part of {unit.name}; shard children before "
            "their parents"
        )
    if unit.data.mesh == data.mesh or owner.shard is param:
        return owner
    if param.requires_grad:  # two shards of a frozen one stay equal
        raise ValueError(
            f"{name} is tied to {owner.name} of {unit.name}, which is sharded over another mesh; "
            "give both units the same mesh"
        )
    return None
