"""What the modules hold of a bucket: its shards, or its gathered parameters.

In the unit's forward and backward, the gathered ones are *shown* in the place of the shards, and
what is written to them goes to the shards afterwards. If they outlast that, they are *lent*:
`parameters()` gives the shards again, but the attribute gives the whole weight, because Python
looks in an instance's `__dict__` first. After `unshard()` they are lent *openly*, in both places.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpc import _C, _compat
from fsdpc._comm.comm import Comm
from fsdpc._compat.dtensors import local_of
from fsdpc._compat.overrides import KEY
from fsdpc._params import wholes
from fsdpc._params.leaves import Leaf, Touches, values_of
from fsdpc._params.shards import Shards
from fsdpc._params.slots import Slot
from fsdpc._params.storage import Gathered, Memory


class Owner(Protocol):
    """The bucket."""

    shards: Shards
    comm: Comm
    core: _C.Bucket
    memory: Memory | None
    leaves: list[Any]
    face: int
    was_swapped: bool

    def show_leaves(self) -> None: ...
    def show_shards(self) -> None: ...
    def has_leaves(self) -> bool: ...
    def meet(self, what: str) -> None: ...
    def on_any_rank(self, flags: list[bool], what: str) -> list[bool]: ...


class Front:
    """csrc/python/member.c shows the copy and takes it back. It calls this for the rest."""

    def __init__(self, bucket: Owner) -> None:
        self._bucket: Owner = weakref.proxy(bucket)
        self._shards = bucket.shards
        self.touches: Touches = []
        self.exposed: set[int] = set()  # whose local tensors were handed out beside a copy
        self.was_lent = False  # so the script may hold the leaves for good
        self._refilled: dict[int, tuple[int, int, int]] = {}

    # ---- Lending

    def lend(self, openly: bool) -> None:
        bucket, shards = self._bucket, self._shards
        self.was_lent = True
        bucket.show_shards()
        bucket.face = _C.LENT_OPENLY if openly else _C.LENT
        for slot in () if openly else shards.slots:
            if slot.table.get(slot.key) is slot.shard and (module := slot.module()) is not None:
                module.__dict__["__getstate__"] = functools.partial(_state_of, slot.module)
                module.__dict__[slot.key] = bucket.leaves[slot.index]
        if openly:
            shards.roster.give_way(bucket.leaves)

    def end_loan(self) -> None:
        for slot in self._shards.slots:
            if (module := slot.module()) is not None:
                module.__dict__.pop(slot.key, None)
                module.__dict__.pop("__getstate__", None)

    def watch(self) -> None:
        for tied, leaf in zip(self._shards.slots_of, self._bucket.leaves, strict=True):
            if type(leaf) is Leaf:
                leaf.__dict__[KEY] = tied[0].loan

    def unwatch(self) -> None:
        for leaf in self._bucket.leaves:
            leaf.__dict__.pop(KEY, None)
        self._refilled.clear()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """The modules have their shards for a while."""
        bucket, face = self._bucket, self._bucket.face
        bucket.show_shards()
        try:
            yield
        finally:
            if face != _C.SHARDS and bucket.core.gathered and bucket.has_leaves():
                bucket.show_leaves()
                if face != _C.SHOWN:
                    self.lend(face == _C.LENT_OPENLY)

    def forget_copy(self) -> None:
        self.exposed.clear()

    # ---- Writes to the gathered parameters

    def keep_writes(self, written: list[Any] | None) -> None:
        """Collective, if there were any."""
        shards, touches, self.touches[:] = self._shards, list(self.touches), []
        leaves, written = self._bucket.leaves, written or []
        with _compat.quick_attributes(), torch.inference_mode(False):
            shards.roster.ready(leaves, [leaf.requires_grad for leaf in leaves])
            written += [leaf for leaf, alias in touches if alias is None or _compat.version(alias)]
            ids = set(map(id, written))
            if any(mine := [id(leaf) in ids for leaf in leaves]):
                name = self._shards.names[mine.index(True)]
                found = self._bucket.on_any_rank(
                    mine, f"{name} was written in forward, so keeping that"
                )
                for index in itertools.compress(range(len(mine)), found):
                    self._keep_write(index)

    def _keep_write(self, index: int) -> None:
        bucket, shards, leaf = self._bucket, self._shards, self._bucket.leaves[index]
        name, slots = shards.names[index], shards.slots_of[index]
        if not isinstance(bucket.memory, Gathered):
            raise NotImplementedError(
                f"{name} was written in forward, but only its class knows how it is sharded; "
                "write to the parameter outside its unit's forward"
            )
        values = local_of(leaf) if isinstance(leaf, DTensor) else values_of(leaf)
        view = bucket.memory.views[index]
        if values.shape != view.shape:
            if leaf.requires_grad:
                raise RuntimeError(
                    f"forward has changed the shape of {name}, which is sharded and trains; give "
                    "it its final shape before fully_shard"
                )
            replacement = nn.Parameter(values.clone(), requires_grad=False)
            for slot in slots:
                slot.put(replacement)
        elif self._is_current(index):
            wholes.merge(values.to(view.device, view.dtype), slots[0], bucket.comm.peers.is_fake)
        else:
            raise RuntimeError(
                f"both {name} and its gathered copy were written; write to one of them at a time"
            )

    # ---- Writes to the shards. The callers have switched `__torch_function__` off.

    def stamp(self, index: int) -> tuple[int, int, int]:
        local = local_of(shard := self._shards.params[index])
        return (
            _compat.version(shard),
            0 if local.is_inference() else _compat.version(local),
            id(local),
        )

    def _is_current(self, index: int) -> bool:
        shards, stamp = self._shards, self.stamp(index)
        return self._refilled.get(index) == stamp or (
            not shards.is_outdated and shards.roster.noted(index) == stamp[:2]
        )

    def has_new_shards(self) -> bool:
        """Whether any was written or replaced since the engine last looked."""
        shards, roster = self._shards, self._shards.roster
        with _compat.quick_attributes():
            moved = any(roster.noted(i) != self.stamp(i)[:2] for i in range(len(shards.params)))
            return moved or shards.is_outdated or any(map(shards.has_moved, shards.slots))

    def _is_filled(self, slot: Slot) -> bool:
        """Whether there is a plain copy of the slot's shard that could be brought up to date."""
        bucket, shard = self._bucket, slot.shard
        return (
            bucket.core.gathered
            and bucket.has_leaves()
            and type(leaf := bucket.leaves[slot.index]) is Leaf
            and leaf.shape == shard.shape
            and local_of(shard).device == self._shards.home
        )

    def _refill(self, slot: Slot) -> None:
        self._bucket.meet(f"{slot.name} was written, so using its whole value")
        with torch.inference_mode(False):
            values_of(self._bucket.leaves[slot.index]).copy_(wholes.joined(slot.shard))
        self._refilled[slot.index] = self.stamp(slot.index)

    def serves(self, slot: Slot, leaf: torch.Tensor) -> bool:
        """Whether a lent parameter can stand for its shard. Collective, if that was written."""
        if not (
            self._is_filled(slot)
            and self._bucket.leaves[slot.index] is leaf
            and slot.present() is slot.shard
            and leaf.requires_grad == slot.shard.requires_grad
        ):
            return False
        if not self._is_current(slot.index) or (
            slot.index in self.exposed and self._differs(slot.index)
        ):
            self._refill(slot)
        return True

    def follow_write(self, slot: Slot) -> None:
        """Collective, if a forward or a backward may read the copy before it is looked at again."""
        is_read = self._bucket.was_swapped or (
            self._bucket.face == _C.SHOWN and not _compat.in_backward()
        )
        if (stand_ins := self._shards.stand_ins) is not None:
            if type(stand_in := stand_ins[slot.index]) is nn.Parameter:
                self._bucket.meet(f"{slot.name} was written inside fsdpc.gathered, so showing that")
                values_of(stand_in).copy_(wholes.joined(slot.shard))
        elif is_read and self._is_filled(slot):
            self._refill(slot)

    def _differs(self, index: int) -> bool:
        memory, shards = self._bucket.memory, self._shards
        if not isinstance(memory, Gathered) or self._bucket.comm.peers.is_fake:
            return False
        rows = shards.shardings[index].rows_of(memory.views[index])
        return not torch.equal(wholes.bits(rows), wholes.bits(shards.locals()[index].to(rows)))

    def has_missed_writes(self) -> bool:
        """Those through a local tensor's `.data` or memory, which only the values show."""
        exposed, self.exposed = self.exposed, set()
        return any(map(self._differs, exposed))


def _state_of(reference: "weakref.ref[nn.Module]") -> dict[str, Any]:
    """A copy or a pickle of a layer has its lent parameters as its own, in the usual place."""
    module: Any = reference()
    state = dict(module.__class__.__getstate__(module))
    state.pop("__getstate__", None)
    table = _compat.parameter_table(module)
    [name] = [key for key, value in state.items() if value is table]
    state[name] = {key: state.pop(key, held) for key, held in table.items()}
    return state
