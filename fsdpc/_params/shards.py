"""A bucket's sharded parameters: the DTensors that the optimizer sees, on the engine's memory."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from fsdpc import _C, _compat
from fsdpc._compat import devices, dtensors, overrides
from fsdpc._compat.tensors import dtype_name, readable
from fsdpc._params.grad_dtypes import GradientDtypes, gradient_dtypes, planned_grad_dtype
from fsdpc._params.leaves import slot_of_leaf
from fsdpc._params.slots import Slot
from fsdpc._params.storage import Layout


class Shards:
    params: list[DTensor]  # each once, however many slots hold it
    names: list[str]
    roster: _C.Roster
    trainable: list[bool]  # as last planned
    layout = Layout(0, [], [], [])  # the same object for as long as it holds
    dtypes: list[GradientDtypes]  # a new list with every plan
    misplaced: list[str]  # what is not on the device where the shards belong

    def __init__(
        self,
        core: _C.Bucket,
        device: torch.device,
        offload: CPUOffloadPolicy | None,
        policy: MixedPrecisionPolicy,
    ) -> None:
        """Unless `core` is transient, the shards move into its flat buffer."""
        self._core, self._device, self._offload = core, device, offload
        self._policy = policy
        self.home = device if offload is None else torch.device("cpu")
        self.was_rebound = False
        self.is_outdated = False  # a shard has changed since the last gather
        self.is_settled = False  # a gather needs no Python, as long as the roster sees no change
        self.stand_ins: list[Any] | None = None  # while set, the modules hold these

    def bind(self, slots: list[Slot]) -> None:
        """Take the slots' shards as the parameters, each one once. The modules stay as they are."""
        self.slots = slots
        self._norms = [slot for slot in slots if slot.is_norm]
        indices: dict[int, int] = {}
        self.index_of_slot = [indices.setdefault(id(slot.shard), len(indices)) for slot in slots]
        self.params = list({id(slot.shard): slot.shard for slot in slots}.values())
        self.slots_of: list[list[Slot]] = [[] for _ in self.params]
        for slot, index in zip(slots, self.index_of_slot, strict=True):
            self.slots_of[index].append(slot)
            slot.index = index
        self.ties = {slot: tied for tied in self.slots_of if len(tied) > 1 for slot in tied}
        self.shardings = [tied[0].sharding for tied in self.slots_of]
        self.names = [tied[0].name for tied in self.slots_of]
        self._planned_for: object = None
        self.is_hooked = any(map(_compat.hooks_of, self.params))
        self.is_outdated = True
        self._enrol()

    def _enrol(self) -> None:
        """A roster watches for changes to the `grad_dtype` that each shard has when it is made."""
        places = tuple(
            (slot.table, slot.key, slot.put if slot.is_watched else None, index)
            for slot, index in zip(self.slots, self.index_of_slot, strict=True)
        )
        if not self.is_outdated:
            self.is_outdated = self.roster.note_writes([]) is not None
        roster = _C.Roster(tuple(self.params), places)
        roster.note_writes([])
        self.roster, self.is_settled = roster, False

    def rename(self) -> None:
        names = [tied[0].name for tied in self.slots_of]
        if names != self.names:
            self.names, self._planned_for, self.is_settled = names, None, False

    @contextlib.contextmanager
    def replaced_by(self, stand_ins: list[Any]) -> Iterator[None]:
        self.stand_ins = stand_ins
        try:
            self.roster.give_way(stand_ins)
            yield
        finally:
            self.stand_ins = None
            for slot in self.slots:
                if slot.has_shard:
                    slot.put(slot.shard)

    @contextlib.contextmanager
    def in_place_of_stand_ins(self) -> Iterator[None]:
        held = [(slot, slot.table[slot.key]) for slot in self.slots if slot.key in slot.table]
        try:
            for slot, _ in held:
                slot.table[slot.key] = slot.shard
            yield
        finally:
            for slot, stand_in in held:
                slot.table[slot.key] = stand_in

    # ---- Following the user's changes

    def refresh(self) -> None:
        """Catch up with whatever has replaced, cast, frozen or retied the modules' shards."""
        if not self.roster.is_in_place():
            self.rebind()
        if self._settings() != self._planned_for or not self.roster.is_as_planned(self._core):
            self.update()

    def rebind(self) -> None:
        if self.stand_ins is not None:
            return
        found = [_replacement(slot) for slot in self.slots]
        before = [slot.shard for slot in self.slots]
        for slot, shard in zip(self.slots, found, strict=True):
            slot.rebind(shard, shard)
        for slot, old in zip(self.slots, before, strict=True):
            slot.rebind(slot.shard, old)
        if any(new is not old for new, old in zip(found, before, strict=True)):
            self.bind(self.slots)
            self.was_rebound = True

    def has_moved(self, slot: Slot) -> bool:
        """Whether the slot has a shard that the next `refresh` would adopt."""
        held = slot.table.get(slot.key)
        return (
            self.stand_ins is None
            and slot.sharding.describes(held)
            and (held is not slot.shard or dtensors.local_of(held) is not self._settled[slot.index])
        )

    def locals(self) -> tuple[torch.Tensor, ...]:
        return tuple(map(dtensors.local_of, self.params))

    def _settings(self) -> list[Any]:
        """What the plan depends on, beyond what the roster can compare with it."""
        settings: list[Any] = [*map(Slot.compute_dtype, self._norms)] if self._norms else []
        if self._core.transient:
            settings += [(s.dtype, s.shape, s.device) for s in self.locals()]
        return settings

    def settle(self) -> None:
        self.is_settled = not (self._norms or self._core.transient)

    def update(self) -> None:
        core, shards, settings = self._core, self.locals(), self._settings()
        self._planned_for = None
        self.trainable = [param.requires_grad for param in self.params]
        for slot in self.slots:
            if slot.has_grad_dtype or slot.shard.grad_dtype is not slot.shard.dtype:
                slot.keep_grad_dtype(slot.shard)
        self._enrol()
        if (layout := self.plan(core)) != self.layout:
            self.layout = layout
        self.dtypes = [
            gradient_dtypes(param, getattr(torch, compute), self._policy.reduce_dtype)
            for param, (_, compute) in zip(self.params, layout.places, strict=True)
        ]
        self.gradient_specs = {
            i: dtensors.spec_in(param, own.sharded)
            for i, (param, own) in enumerate(zip(self.params, self.dtypes, strict=True))
            if own.sharded is not None and own.sharded is not param.dtype
        }
        # Shards that are elsewhere, as on the meta device, are adopted once they arrive.
        self.misplaced = [
            f"{name} is on {shard.device}"
            for name, shard in zip(self.names, shards, strict=True)
            if shard.device != self.home
        ]
        if not self.misplaced:
            self._settle(shards)
        self._settled = self.locals()
        self._planned_for = settings

    def check_place(self, unit: str) -> None:
        if self.misplaced:
            raise RuntimeError(
                f"{unit}: {self.misplaced[0]}, but its shards belong on {self.home}; "
                "move the model there first, with to_empty() if it is on the meta device"
            )

    def plan(self, core: _C.Bucket, overrides: bool = True) -> Layout:
        """`overrides` are the compute dtypes that single parameters have of their own."""
        shards = self.locals()
        shapes = [s.gathered_shape(p) for s, p in zip(self.shardings, self.params, strict=True)]
        computes = [next(filter(None, map(Slot.compute_dtype, t)), None) for t in self.slots_of]
        nbytes, places = core.plan(
            tuple(
                (
                    self.names[i],
                    tuple(shapes[i]),
                    self.shardings[i].dim,
                    dtype_name(shards[i].dtype),
                    compute if overrides else None,
                    self.trainable[i],
                    self._planned_gradient(self.params[i], compute),
                )
                for i, compute in enumerate(computes)
            )
        )
        return Layout(nbytes, places, shapes, [s.parallel for s in self.shardings])

    def _planned_gradient(self, param: DTensor, override: str | None) -> str | None:
        compute = getattr(torch, override) if override else self._policy.param_dtype
        dtype = planned_grad_dtype(param, compute)
        return None if dtype is param.dtype else dtype_name(dtype)

    @torch.inference_mode(False)
    def _settle(self, shards: tuple[torch.Tensor, ...]) -> None:
        if self._offload is not None:
            pin = self._offload.pin_memory
            settled = [devices.offloaded(shard, self._device, pin) for shard in shards]
        elif self._core.transient or self._core.holds(shards):
            return
        else:
            settled = [torch.from_dlpack(capsule) for capsule in self.adopt(shards, self._core)]
        for param, before, local in zip(self.params, shards, settled, strict=True):
            if _can_move(before, local):
                before.data = local  # so that a `state_dict()` from before follows
            else:
                dtensors.set_local(param, local)

    def adopt(self, shards: Sequence[torch.Tensor], core: _C.Bucket) -> list[Any]:
        pairs = zip(shards, self.names, strict=True)
        return core.adopt(
            tuple(readable(s, "the shard of", name).to(self._device) for s, name in pairs)
        )

    # ---- Gradients

    def local_gradients(self) -> tuple[torch.Tensor | None, ...]:
        """What the next reduction adds to. The user may have assigned any of them."""
        if (found := self.roster.gradients()) is None:
            return (None,) * len(self.params)
        return tuple(
            grad if grad is None else _local_gradient(param, grad, name)
            for param, grad, name in zip(self.params, found, self.names, strict=True)
        )

    def receive_gradients(self, reduced: list[tuple[int, Any]]) -> list[DTensor]:
        """Take the engine's finished results. Returns the shards that may have hooks to run."""
        hooked = self.roster.deliver(reduced)
        if specs := self.gradient_specs:  # the roster has given each its parameter's
            found: Any = self.roster.gradients()
            for index, result in reduced:
                if result is not None and index in specs:
                    dtensors.set_spec(found[index], specs[index])
        return hooked

    def add_gradients(
        self, results: dict[int, torch.Tensor], arrived: dict[int, torch.dtype]
    ) -> list[DTensor]:
        """The same for results that have yet to be cast, moved and accumulated.

        `arrived` gives the dtypes of those for which neither the user nor the policy has set one.
        """
        earlier = self.local_gradients()
        for index, result in results.items():
            param, total = self.params[index], earlier[index]
            dtype = self.dtypes[index].sharded or arrived.get(index, param.dtype)
            result = result.to(self.home, dtype, copy=True)
            if total is None:
                set_gradient(param, dtensors.wrap_gradient(param, result))
            else:
                total += result
        return [self.params[index] for index in results]


def set_gradient(param: DTensor, gradient: DTensor) -> None:
    vars(gradient)[overrides.KEY] = overrides.watch_of(param)
    with _compat.quick_attributes():
        param.grad = gradient


def _can_move(before: torch.Tensor, after: torch.Tensor) -> bool:
    """A view would keep its base alive."""
    return (
        type(before) is type(after) is torch.Tensor
        and before is not after
        and _compat.base_of(before) is None
        and not (before.is_inference() or before.requires_grad)
    )


def _replacement(slot: Slot) -> DTensor:
    """What does not train may stay in the slot unsharded. The shard is then left unused."""
    param = slot.table.get(slot.key)
    if param is not None and (other := slot_of_leaf(param)) is not None:  # tied by attribute
        slot.put(param := other.shard)
    slot.has_shard = isinstance(param, DTensor) or param is None or param.requires_grad
    if not slot.has_shard:
        return slot.shard
    if param is not slot.shard and not (slot.sharding.describes(param) and param.is_leaf):  # type: ignore[union-attr]
        found = param.placements if isinstance(param, DTensor) else type(param).__name__
        found = found if param is None or param.is_leaf else "the result of a computation"
        raise RuntimeError(
            f"{slot.name} was replaced after fully_shard by something that is not sharded like it "
            f"({found}); change the model before fully_shard, or assign distribute_tensor(value, "
            f"mesh, {list(slot.sharding.placements)}) as a Parameter; run "
            "torch.func.functional_call inside fsdpc.gathered(model)"
        )
    assert isinstance(param, DTensor)
    return param


def _local_gradient(param: DTensor, grad: torch.Tensor, name: str) -> torch.Tensor:
    if not isinstance(grad, DTensor) or grad.device_mesh != param.device_mesh:
        raise ValueError(
            f"{name}.grad must be a DTensor sharded like its parameter, or None; "
            f"torch.zeros_like({name}) makes one"
        )
    if not dtensors.same_sharding(grad, param):  # as DTensor's own backward may leave it
        with torch.no_grad():
            set_gradient(param, grad := grad.redistribute(placements=param.placements))
    local = dtensors.settled(dtensors.local_of(grad))
    dense = readable(local, "the sharded gradient of", name)
    if dense is not dtensors.local_of(grad):
        set_gradient(param, dtensors.wrap_gradient(param, dense))
    return dense
