"""The units in a tree of modules: which is the root, what they are called, and their ties."""

import collections

from torch import nn

from fsdpc._params.bucket import bucket_of
from fsdpc._params.slots import UNIT, Slot, slots_of
from fsdpc._units.unit import Unit


def unit_of(module: nn.Module) -> Unit | None:
    return vars(module).get(UNIT)


def units_in(module: nn.Module) -> list[Unit]:
    """The units at and below a module, each once, and each parent before its children."""
    units = (unit_of(submodule) for submodule in module.modules())
    return list(dict.fromkeys(unit for unit in units if unit is not None))


def units_owning(model: nn.Module) -> list[Unit]:
    """The units in a module, after those outside it that own some of its parameters."""
    inside = units_in(model)
    buckets = (bucket_of(slot) for module in model.modules() for slot in slots_of(module))
    owners = {bucket.unit() for bucket in buckets if bucket is not None} - {None, *inside}
    return [*sorted(owners, key=lambda unit: unit.name), *inside]


def sharded_units(model: nn.Module, caller: str) -> list[Unit]:
    """The same for a user's argument, which must have some."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module, not {type(model).__name__}")
    for unit in (units := units_owning(model)):
        unit.model.discard_failed_backward()
    if not units:
        raise ValueError(
            f"nothing in {type(model).__name__} is sharded by fsdpc; call {caller} after "
            "fsdpc.fully_shard"
        )
    return units


def arrange(root: Unit, at_use: bool) -> tuple[Unit, ...]:
    """The units from `root` down. It names them and their parameters by path, and moves ties."""
    modules = root.modules()
    paths: dict[int, str] = {}
    for i, module in enumerate(modules):
        for path, submodule in module.named_modules(prefix=str(i) if len(modules) > 1 else ""):
            paths.setdefault(id(submodule), path)
    chains = _chains(root)
    parents = {chain[-2] for chain in chains.values() if len(chain) > 1}
    for unit in chains:
        unit.encloses = unit in parents
        if unit is not root:
            unit.name = ", ".join(paths[id(m)] for m in unit.modules() if id(m) in paths)
        for slot in unit.slots():
            if (path := paths.get(id(slot.module()))) is not None:
                slot.name = f"{path}.{slot.key}" if path else slot.key
    _move_ties(chains, at_use)

    return tuple(chains)


def _chains(root: Unit) -> dict[Unit, list[Unit]]:
    """For each unit, those that enclose all of its modules: from the root down to itself."""
    chains: dict[Unit, list[Unit]] = {}
    seen: set[tuple[int, int]] = set()

    def visit(module: nn.Module, above: list[Unit]) -> None:
        if (key := (id(module), id(above[-1]) if above else 0)) in seen:
            return
        seen.add(key)
        if (unit := unit_of(module)) is not None and unit not in above:
            chains[unit] = [*_shared(chains.get(unit, above), above), unit]
            above = [*above, unit]
        for child in module.children():
            visit(child, above)

    for module in root.modules():
        visit(module, [])
    return chains


def _shared(a: list[Unit], b: list[Unit]) -> list[Unit]:
    return [unit for unit in a if unit in b]


def _move_ties(chains: dict[Unit, list[Unit]], at_use: bool) -> None:
    """A parameter that several units use moves to the nearest unit that encloses them all."""
    holders: dict[int, list[tuple[Unit, Slot]]] = collections.defaultdict(list)
    for unit in chains:
        for bucket in unit.buckets if at_use else ():
            with bucket.front.aside():
                bucket.shards.rebind()
            bucket.shards.was_rebound = False
        if at_use:
            unit.sort_again()
        for slot in unit.slots():
            holders[id(slot.shard)].append((unit, slot))

    moves: dict[Slot, Unit] = {}
    for uses in holders.values():
        units = list(dict.fromkeys(unit for unit, _ in uses))
        if len(units) > 1 and not all(slot.is_borrowed for _, slot in uses):
            enclosing = chains[units[0]]
            for unit in units[1:]:
                enclosing = _shared(enclosing, chains[unit])
            moves.update((slot, enclosing[-1]) for _, slot in uses)
    if not moves:
        return
    for slot in moves:
        slot.is_borrowed = False
        slot.rebind(slot.shard, slot.shard)
    members: dict[Unit, list[Slot]] = {unit: [] for unit in chains}
    for unit in chains:
        for slot in unit.slots():
            members[moves.get(slot, unit)].append(slot)
    changed = [
        unit for unit, slots in members.items() if any(s in moves for s in (*slots, *unit.slots()))
    ]
    for unit in changed:
        for bucket in unit.buckets:
            bucket.reshard(False)
    for unit in reversed(changed):  # those that lose a parameter before those that adopt it
        unit.set_slots(members[unit])
