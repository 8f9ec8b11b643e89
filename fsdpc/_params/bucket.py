"""A bucket: the parameters of a unit that share a mesh. One gather and one reduction serve them.

A plain step of it runs in csrc/python/member.c. This plans that, and does what is not plain.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from fsdpc import _C, _compat
from fsdpc._comm.comm import Comm, comm_of
from fsdpc._comm.custom import Collectives, CustomReplicas
from fsdpc._comm.mesh import DataMesh
from fsdpc._compat.gradients import run_hooks
from fsdpc._compat.tensors import dtype_name, imported, readable
from fsdpc._params import wholes
from fsdpc._params.front import Front
from fsdpc._params.grad_dtypes import Arrivals
from fsdpc._params.leaves import Leaf, belong
from fsdpc._params.reduce_hooks import InputFunction, Packer, ResultHook
from fsdpc._params.shards import Shards, set_gradient
from fsdpc._params.slots import Slot
from fsdpc._params.storage import Gathered, Memory

Gradients = tuple[torch.Tensor | None, ...]


@dataclass
class Options:
    """What `fully_shard` and the setters have asked of a unit. Each of its buckets obeys them."""

    policy: MixedPrecisionPolicy
    offload: CPUOffloadPolicy | None
    reshard_after_forward: bool | int | None
    reshard_after_backward: bool = True
    gathers_in_backward: bool = True
    open_reductions: int = 1
    sync: bool = True
    all_reduce: bool = True
    root: bool = True
    manual: bool = False  # the user says when the backwards of a step have ended
    keep_storage: bool = False
    in_current_stream: bool = False
    divisor: float | None = None
    inherits_divisor: bool = False  # from a unit above that has no parameters
    hook: ResultHook | None = None
    input_function: InputFunction | None = None
    collectives: Collectives = field(default_factory=Collectives)


class OwnHook(functools.partial[Any]):
    """A hook of fsdpc's on a shard. Any other is the user's."""

    __torch_unserializable__ = True  # or saving the shard would warn


class Bucket(_C.Member):
    shards: Shards
    front: Front
    memory: Memory | None

    def __init__(self, unit: _C.Unit, data: DataMesh, options: Options, transient: bool) -> None:
        """A `transient` bucket's shards live outside its flat buffer. `bind` must follow."""
        self.unit: Callable[[], Any] = weakref.ref(unit)
        self.data, self.name = data, unit.name
        self._options, self._on_gradient = options, _C.Latch(unit)
        any_group = data.shard_group or data.replica_group
        assert any_group is not None
        self.comm = comm_of(any_group, data.device, alone=data.shard_group is None)
        self.replicas = self._neighbours = None
        if data.replica_group is not None and data.replica_group.size() > 1:
            self.replicas = comm_of(data.replica_group, data.device)
        size = options.reshard_after_forward
        if size is not None and 1 < size < data.world:
            self._neighbours = comm_of(data.neighbours(size), data.device)

        self.policy = options.policy
        self._custom_replicas: CustomReplicas | None = None
        self.core = self.reducer = self._usual_reducer = self.new_core(options.policy)
        self.core.transient = transient or options.offload is not None
        self.shards = Shards(self.core, data.device, options.offload, options.policy)
        self.is_replicated = self.replicas is not None
        self._collectives = Collectives()
        self.spares, self.leaves, self.due_hooks = self.comm.spares, [], []
        self.is_guessed = True
        self.front = Front(self)
        self.doubts: set[str] = set()  # which of its copies the ranks may hold different values of
        self._held: dict[int, torch.Tensor] = {}  # results of early reductions, for the hook
        self._graphs: list[Gradients] = []  # those of backwards with `create_graph`
        self._followed: object = None  # the shards' `dtypes`, as of `_follow_plan`
        self._has_free_gradients = self._has_plain_parts = False
        self.model_number = self._units = 0
        self._packer: Packer | None = None
        self._arrivals: Arrivals | None = None
        self._arrived: dict[int, torch.dtype] = {}

    # ---- Setting up

    def new_core(self, policy: MixedPrecisionPolicy | None) -> _C.Bucket:
        dtypes = (None, None) if policy is None else (policy.param_dtype, policy.reduce_dtype)
        others = self._custom_replicas or self.replicas, self._neighbours
        param, reduce = (None if dtype is None else dtype_name(dtype) for dtype in dtypes)
        replicas, neighbours = (None if comm is None else comm.core for comm in others)
        return _C.Bucket(self.comm.core, self.name, param, reduce, replicas, neighbours)

    def bind(self, slots: list[Slot]) -> None:
        self.shards.bind(slots)
        self.shards.update()
        for slot in slots:
            slot.bucket = weakref.ref(self)
        Slot.changes += 1
        self._doubt_all()

    def _doubt_all(self) -> None:
        self.doubts = {"scalars", "replicas"} if self.is_replicated else {"scalars"}
        self.unified_ahead: tuple[int, list[int]] | None = None

    def doubt(self) -> None:
        """The shards have values that each rank has come by on its own."""
        self._doubt_all()
        if (unit := self.unit()) is not None:
            unit.model.may_differ = True

    def set_name(self, name: str, model: int, units: int = 0, rename: bool = True) -> None:
        self.name, self.model_number, self._units = name, model, units
        for core in {self.core, self.reducer, self._usual_reducer}:
            core.set_name(name, model, units)
        if rename:
            self.shards.rename()

    def obey(self) -> None:
        """Pass the options on to the engine."""
        options = self._options
        reshard = options.reshard_after_forward
        if reshard is None:
            self.reshard_after_forward = _C.RESHARD_UNLESS_ROOT
        elif reshard is False or (reshard is not True and reshard == 1):
            self.reshard_after_forward = _C.RESHARD_NEVER
        elif reshard is True or self._neighbours is None:
            self.reshard_after_forward = _C.RESHARD_ALWAYS
        else:
            self.reshard_after_forward = _C.RESHARD_TO_NEIGHBOURS
        self.core.root, self.keeps_storage = options.root, options.keep_storage
        if options.collectives is not self._collectives:
            self._collectives = options.collectives
            self._choose_reducer()
            for core in {self.core, self.reducer}:
                options.collectives.install(core, self.comm.peers)
        if options.input_function is not None and self._packer is None:
            self._packer = Packer()
        reducer = self.reducer
        reducer.sync, reducer.all_reduce = options.sync, options.all_reduce
        reducer.unfinished = (
            options.hook is not None or options.offload is not None or self._has_free_gradients
        )
        count = self.data.world * (1 if self.replicas is None else self.replicas.world)
        reducer.set_divisor(options.divisor or count)
        self.scale = count / (options.divisor or count)  # from the ranks' mean to the gradient
        self._review()

    def _review(self) -> None:
        self.is_plain = not (
            self.reducer.unfinished
            or self._followed is not self.shards.dtypes
            or self.shards.is_hooked
            or self.shards.gradient_specs
            or self._has_plain_parts
            or self._custom_replicas
            or self._packer
            or self._arrivals
            or self._graphs
        )

    def expect_hooks(self) -> None:
        self.shards.is_hooked, self.is_plain = True, False

    def _choose_reducer(self) -> None:
        """An engine keeps its replicas for life, so a custom all-reduce needs one of its own."""
        if self._collectives.all_reduce is None or self.replicas is None:
            self.reducer, self._custom_replicas = self._usual_reducer, None
        elif self._custom_replicas is None:
            self._custom_replicas = CustomReplicas.beside(self.replicas)
            self.reducer = self.new_core(self.policy)
            self.reducer.set_name(self.name, self.model_number, self._units)
            self.shards.plan(self.reducer)
            self.is_connected = False

    def refresh(self) -> None:
        """Catch up with whatever the user has done to the shards."""
        self.shards.refresh()
        if self._followed is not self.shards.dtypes:
            self._follow_plan()

    def _follow_plan(self) -> None:
        dtypes = self.shards.dtypes
        if self.reducer is not self._usual_reducer:
            self.shards.plan(self.reducer)
        undecided = [i for i, own in enumerate(dtypes) if own.sharded is None]
        if self._arrivals is None or self._arrivals.indices != undecided:
            self._arrivals = Arrivals(undecided) if undecided else None
        self._has_free_gradients = any(own.is_free for own in dtypes)
        self._has_plain_parts = any(each.has_plain_parts for each in self.shards.shardings)
        self.obey()
        if self.has_leaves():
            self._follow_shards()
        self._followed = dtypes
        self._review()

    def _follow_shards(self) -> None:
        for leaf, slots in zip(self.leaves, self.shards.slots_of, strict=True):
            belong(leaf, slots[0])
        self._set_grad_dtypes()

    def _set_grad_dtypes(self) -> None:
        assert isinstance(self.memory, Gathered)
        self.memory.set_grad_dtypes([own.gathered for own in self.shards.dtypes])

    def transports(self) -> list[str]:
        """That of the shards, and then any other."""
        first = "c10d" if self._collectives.serve(self.comm.peers) else self.comm.transport()
        if self.replicas is None:
            return [first]
        return [first, "c10d" if self._custom_replicas else self.replicas.transport()]

    def connect(self) -> None:
        """Collective the first time."""
        if not self.is_connected:
            for comm in (self.comm, self._custom_replicas or self.replicas, self._neighbours):
                if comm is not None:
                    comm.connect()
            if self.replicas is not None and self._custom_replicas is None:
                self.comm.vote_alike(self.replicas)
            self.is_connected, self.is_guessed = True, self.comm.guesses_in_forward

    def all_comms(self) -> list[Comm]:
        """Those that share its rows, and then any replicas."""
        return [self.comm] if self.replicas is None else [self.comm, self.replicas]

    def meet(self, what: str) -> None:
        """Collective, among the ranks that share its rows."""
        self.connect()
        self._await_forward()
        self.comm.meet(what)

    def _await_forward(self) -> None:
        """Ranks may have other units to run before they get here."""
        if (unit := self.unit()) is not None and unit.model.lead is not None:
            unit.await_forward(self)

    def on_any_rank(self, flags: list[bool], what: str) -> list[bool]:
        """Collective, replicas included."""
        self.connect()
        for comm in self.all_comms():
            if comm.world > 1 and flags:
                comm.meet(what)
                every = comm.peers.exchange(_C.SETUP_LANE, bytes(flags), True)
                flags = [any(every[i :: len(flags)]) for i in range(len(flags))]
        return flags

    # ---- Gathering

    def _follow_changes(self) -> None:
        shards = self.shards
        self.refresh()
        shards.check_place(self.name)
        if shards.was_rebound and (unit := self.unit()) is not None:
            shards.was_rebound = unit.model.is_linked = False
        self.connect()

    def _offer(self, starting: bool) -> None:
        shards = self.shards
        if not self.has_leaves():
            memory = Gathered(
                shards.layout, self.data.device, self._on_gradient, self.front.touches
            )
            self.memory, self.leaves = memory, memory.params
            self._follow_shards()
        if starting and self.core.transient:
            shards.adopt(shards.locals(), self.core)
        shards.settle()

    def free_storage(self) -> None:
        if self.memory is not None:
            self.memory.free(self.spares, self.name)

    # ---- What the watch asks

    def compute_dtype(self, slot: Slot) -> torch.dtype:
        return getattr(torch, self.shards.layout.places[slot.index][1])  # type: ignore[no-any-return]

    def expose(self, slot: Slot) -> None:
        if self.core.gathering:  # what that reads would depend on each rank's timing
            self.shards.is_outdated = True
        elif self.core.gathered:
            self.front.exposed.add(slot.index)

    def leaf_for(self, slot: Slot) -> Leaf | None:
        """What takes the gradient of a whole value that was gathered apart from the unit."""
        core, shards = self.core, self.shards
        if core is not self._usual_reducer or shards.stand_ins is not None:
            return None
        if not (core.gathered or core.gathering):
            self.catch_up()
            shards.roster.ready(self.leaves, shards.trainable)
            self.reshard(True)
        leaf = self.leaves[slot.index]
        if type(leaf) is not Leaf or not (leaf.requires_grad and self.has_leaves()):
            return None
        self.uses += 1
        return leaf

    def drop_unsynced(self, slot: Slot) -> None:
        if self.reducer.unsynced or self._packer is not None:
            self.reducer.drop_unsynced(slot.index)
            for kept in (self._packer, self._arrivals):
                if kept is not None:
                    kept.forget_one(slot.index)
        self._graphs = [(*g[: slot.index], None, *g[slot.index + 1 :]) for g in self._graphs]

    def reduce_alone(self, slot: Slot, terms: list[torch.Tensor]) -> torch.Tensor | None:
        """Collective. The gradient of one shard, for `autograd.grad`."""
        if not self.on_any_rank([bool(terms)], f"averaging the gradient of {slot.name}")[0]:
            return None
        shard, leaf = slot.shard, self.leaves[slot.index]
        total = sum(terms[1:], terms[0]) if terms else torch.zeros_like(leaf)
        return wholes.reduced(_hooked(total, shard), slot, self.scale)

    # ---- Reducing

    def _readable(self, gradient: torch.Tensor, index: int) -> torch.Tensor:
        reduce = self.shards.dtypes[index].reduce
        gradient = self.shards.shardings[index].local_gradient(gradient, reduce)
        return readable(gradient, "the gradient of", self.shards.names[index])

    def _has_gradients(self) -> bool:
        with _compat.quick_attributes():
            return any(leaf.is_leaf and leaf.grad is not None for leaf in self.leaves)

    def _start_reduction(self, gradients: Gradients | None, create_graph: bool) -> None:
        shards = self.shards
        if self._followed is not shards.dtypes:
            self._follow_plan()
        if gradients is None and self.has_leaves():
            gradients = shards.roster.take_gradients(self.leaves)
        gradients = gradients or (None,) * len(shards.params)
        if shards.is_hooked:
            pairs = zip(gradients, shards.params, strict=True)
            gradients = tuple(g if g is None else _hooked(g, shard) for g, shard in pairs)
        if create_graph:
            self._graphs.append(gradients)
            self.is_plain = False
        gradients = tuple(g if g is None else self._readable(g, i) for i, g in enumerate(gradients))
        reducer, arrivals = self.reducer, self._arrivals
        if arrivals is not None:
            arrivals.note(gradients)
        if self._packer is not None:
            function = self._options.input_function
            gradients = self._packer.apply(function, gradients, shards, reducer.sync)
        _compat.profiled("start_reduction", self.name, reducer.start_reduction, gradients)
        if arrivals and reducer.reducing:
            arrivals.share(self.comm.peers)
            if self.replicas is None:
                self._arrived = arrivals.take()

    def has_leaves(self) -> bool:
        """Whether the leaves are those of the present plan."""
        return self.memory is not None and self.memory.layout is self.shards.layout

    def _start_replicas(self, serves: bool) -> None:
        reducer = self.reducer
        if self._custom_replicas is not None:
            self._custom_replicas.serve(self._collectives)
        start = reducer.serve_replicas if serves else reducer.pass_to_replicas
        _compat.profiled("reduce", self.name, start)
        if self._arrivals and self.replicas is not None and reducer.reducing:
            self._arrivals.share(self.replicas.peers)
            self._arrived = self._arrivals.take()

    def _finish_reduction(self) -> list[Any]:
        reducer, shards = self.reducer, self.shards
        if not reducer.unfinished:
            earlier = shards.local_gradients()
            hooked = shards.receive_gradients(
                _compat.profiled("reduce", self.name, reducer.finish_reduction, earlier)
            )
        else:
            reduced = _compat.profiled(
                "reduce", self.name, reducer.finish_reduction, (None,) * len(shards.params)
            )
            results = {index: imported(result) for index, result in reduced}
            if self._options.hook is not None:
                results = self._through_hook(self._options.hook, results)
            hooked = shards.add_gradients(results, self._arrived)
        if self._graphs:
            self._attach_graphs()
        return hooked

    def _run_hooks(self) -> None:
        if self._held and self._options.hook is not None:  # another rank's reduction came last
            results = self._through_hook(self._options.hook, {})
            self.due_hooks += self.shards.add_gradients(results, self._arrived)
        due, self.due_hooks = self.due_hooks, []
        run_hooks({id(shard): shard for shard in due}.values())

    def _through_hook(
        self, hook: ResultHook, results: dict[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """It runs once in a backward, on the sum of that backward's reductions."""
        held, self._held = self._held, {}
        results = held | {i: held[i] + each if i in held else each for i, each in results.items()}
        if self.is_early:
            self._held = results
            return {}
        changed = hook.apply(results, self.shards)
        if unused := [i for i in changed if i not in results]:  # unless the hook gives them one
            found = torch.stack([changed[i].any() for i in unused]).float()
            self.comm.core.all_reduce(found)
            for index in itertools.compress(unused, (found == 0).tolist()):
                del changed[index]
        return changed

    def _attach_graphs(self) -> None:
        graphs, self._graphs = self._graphs, []
        self._review()
        with _compat.quick_attributes():
            for shard, *terms in zip(self.shards.params, *graphs, strict=True):
                if shard.grad is not None and shard.requires_grad:
                    terms = [term for term in terms if term is not None and term.requires_grad]
                    set_gradient(shard, wholes.with_graph(shard.grad, terms))

    def _discard(self, also_unsynced: bool) -> None:
        for core in {self.core, self.reducer}:
            core.reset(also_unsynced)
        for kept in (self._packer, self._arrivals) if also_unsynced else ():
            if kept is not None:
                kept.forget()
        self.shards.roster.take_gradients(self.leaves)
        self._held, self.due_hooks, self._graphs = {}, [], []
        self._review()


def bucket_of(slot: Slot) -> Bucket | None:
    return cast(Bucket | None, slot.bucket())


def _hooked(gradient: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """A shard's hooks get what they would without sharding: this rank's whole gradient."""
    for hook in list((_compat.hooks_of(shard) or {}).values()):
        if type(hook) is not OwnHook:
            gradient = gradient.to(torch.promote_types(gradient.dtype, shard.dtype))
            gradient = gradient if (result := hook(gradient)) is None else result
    return gradient
