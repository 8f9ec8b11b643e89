"""A unit as torch sees it. Each hook reports an event to csrc/core/step.c, and marks the graph."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fsdpc import _C, _compat
from fsdpc._comm.mesh import DataMesh
from fsdpc._compat import devices, dtensors
from fsdpc._compat.tensors import is_extended, is_wrapper
from fsdpc._params.bucket import Bucket, Options
from fsdpc._params.slots import Slot
from fsdpc._params.subclasses import SubclassBucket
from fsdpc._units.call import Call
from fsdpc._units.detours import close_spans
from fsdpc._units.marks import Visit

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Unit(_C.Unit):
    buckets: tuple[Bucket, ...]
    _visit: Callable[[], Visit | None]  # the last to begin. Only its call and its marks hold it.

    # ---- Setting up

    def __init__(
        self, modules: Sequence[nn.Module], slots: list[Slot], data: DataMesh, options: Options
    ) -> None:
        """Take the slots' shards. The modules stay as they are."""
        super().__init__(len(modules))
        self.name = ", ".join(type(module).__name__ for module in modules)
        self._modules = [weakref.ref(module) for module in modules]
        self._numbers = {id(module): number for number, module in enumerate(modules)}
        self.data, self.options = data, options
        self._by_key: dict[object, Bucket] = {}
        self.casts = True  # its policy applies to inputs and outputs
        self.set_slots(slots)

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def slots(self) -> Iterator[Slot]:
        return (slot for bucket in self.buckets for slot in bucket.shards.slots)

    def set_slots(self, slots: list[Slot]) -> None:
        """Sort the slots into buckets. The first is always there, on the unit's own mesh."""
        plain = (self.data.shard_group, self.data.replica_group, "plain")
        members: dict[Any, list[Slot]] = {plain: [], **{key: [] for key in self._by_key}}
        for slot in slots:
            members.setdefault(_key_of(slot), []).append(slot)
        for key, own in members.items():
            if is_new := key not in self._by_key:
                data = own[0].sharding.data if own else self.data
                kind = SubclassBucket if key[2] == "extended" else Bucket
                self._by_key[key] = kind(self, data, self.options, key[2] == "borrowed")
            if is_new or own != self._by_key[key].shards.slots:
                self._by_key[key].bind(own)
                if not own:
                    self._by_key[key].free_storage()
        self.buckets = tuple(self._by_key[key] for key in members if members[key] or key == plain)
        self.configure()

    def sort_again(self) -> None:
        """Follow shards that have gained or lost `fsdp_pre_all_gather` since they were cut."""
        if any(_key_of(s) != key for key, b in self._by_key.items() for s in b.shards.slots):
            self.reshard()
            self.set_slots(list(self.slots()))

    def configure(self, **changes: Any) -> None:
        options = self.options
        vars(options).update(changes)
        policy = options.policy
        self._input_dtype = policy.param_dtype if policy.cast_forward_inputs else None
        self.is_root, self.is_hooked = options.root, options.hook is not None
        self.reshard_after_backward = options.reshard_after_backward
        self.gathers_in_backward = options.gathers_in_backward
        self.is_guessed = not options.in_current_stream
        for bucket in self.buckets:
            bucket.obey()

    def is_trainable(self) -> bool:
        return any(any(bucket.shards.trainable) for bucket in self.buckets)

    @contextlib.contextmanager
    def suspended(self, casts: bool) -> Iterator[None]:
        """Let forwards through, for a caller that gives the modules whole parameters."""
        self.finish_unshard()
        self.is_suspended, self.casts = True, casts
        try:
            yield
        finally:
            self.casts = True
            self.resume()

    # ---- Forward

    @property
    def in_forward(self) -> bool:
        if self.calls:
            self._forget_dead_calls(None)
        return bool(self.calls)

    def _forget_dead_calls(self, entered: nn.Module | None) -> None:
        """Torch runs no hook when Ctrl-C interrupts a forward, so its calls stay open till this."""
        module = self.calls[0].module
        if module is None or _compat.in_backward():
            return
        if _compat.calls_on_stack(module) <= (module is entered):
            self.model.forget_calls()

    @_compat.hide_from_compiler
    def before_forward(
        self, module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        """`module` is None unless torch's hooks are what closes the call."""
        if self.calls and not self.is_suspended:
            self._forget_dead_calls(module)
        entry = self.enter(call := Call(module))
        visit = self._visit() if entry == _C.VISITS else None
        if entry & _C.VISITS and visit is None:
            records = torch.is_grad_enabled() and _compat.current_backward() < 0
            self._visit = weakref.ref(visit := Visit(self, records))
            for number, reference in enumerate(self._modules):
                if reference() is None:
                    self.pass_over(number)
        moves = entry & _C.LEADS or (self.is_suspended and self.is_root)
        return call.enter(
            (args, kwargs),
            self._input_dtype if self.casts else None,
            devices.input_device(self.data.device) if moves else None,
            visit,
            mark=bool(entry & _C.FIRST),
        )

    @_compat.hide_from_compiler
    def after_forward(self, module: nn.Module | None, args: tuple[Any, ...], output: Any) -> Any:
        call = self.calls[-1] if self.calls else Call(None)
        copies = []
        for bucket in self.buckets:
            if bucket.memory is not None and bucket.core.gathered:
                copies += bucket.memory.copies
        dtype = self.options.policy.output_dtype if self.casts else None
        return call.leave(output, dtype, copies, self.is_trainable)

    @_compat.hide_from_compiler
    def close_call(self, module: nn.Module | None, *_: Any) -> None:
        """Runs whether forward returned or raised."""
        try:
            self.leave(self._numbers.get(id(module), -1))
        finally:
            close_spans()

    @_compat.hide_from_compiler
    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Treat a method of one of the unit's modules as a forward."""
        try:
            args, kwargs = self.before_forward(None, args, kwargs)
            return self.after_forward(None, args, method(*args, **kwargs))
        finally:
            self.close_call(None)


def _key_of(slot: Slot) -> tuple[Any, Any, str]:
    data, local = slot.sharding.data, dtensors.local_of(slot.shard)
    extended = is_extended(local) or is_wrapper(local)
    kind = "extended" if extended else "borrowed" if slot.is_borrowed else "plain"
    return data.shard_group, data.replica_group, kind
