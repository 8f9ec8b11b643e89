"""The methods that `fully_shard` adds to a module."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn, cast, overload

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.distributed.fsdp import FSDPModule as _TorchModule

from fsdpc import _C, _compat
from fsdpc._compat import devices, fsdp2
from fsdpc._params.reduce_hooks import InputFunction, ResultHook
from fsdpc._params.slots import grad_dtypes_kept
from fsdpc._units import buffers
from fsdpc._units.copying import copy_module
from fsdpc._units.model import Units, model_of
from fsdpc._units.tree import unit_of, units_in
from fsdpc._units.unit import Unit
from fsdpc.experimental import reduce_scatter_input_fn_with_native_copy


def _unit(module: object) -> Unit:
    unit = unit_of(module) if isinstance(module, nn.Module) else None
    if unit is None:
        raise ValueError(f"expected a module that fsdpc has sharded, not {type(module).__name__}")
    model_of(unit).discard_failed_backward()
    return unit


def _units(module: "FSDPModule", recurse: bool) -> list[Unit]:
    own = _unit(module)
    return units_in(cast(nn.Module, module)) if recurse else [own]


def _lead(module: "FSDPModule", method: str) -> Unit:
    """The root, or a unit below a root that is never called."""
    unit = _unit(module)
    if not unit.is_root and model_of(unit).has_run:
        raise RuntimeError(f"call {method} on the root module, not on {unit.name}")
    return unit


def _led_by(lead: Unit) -> Units:
    """A new tuple, in the model's order."""
    below = {unit for module in lead.modules() for unit in units_in(module)}
    return tuple(unit for unit in model_of(lead).units if lead.is_root or unit in below)


class _UnshardHandle(torch.distributed.fsdp.UnshardHandle):
    def __init__(self, unit: Unit) -> None:
        self._unit: Unit | None = unit

    @_compat.hide_from_compiler
    def wait(self) -> None:
        unit, self._unit = self._unit, None
        if unit is not None:
            unit.finish_unshard()


class _ReductionHandle(fsdp2.GradientReductionHandle):
    def __init__(self, lead: Unit) -> None:
        self._lead: Unit | None = lead
        self._units = _led_by(lead)
        model_of(lead).start_finalization(lead, self._units)

    @_compat.hide_from_compiler
    def wait(self) -> None:
        if (lead := self._lead) is None:
            return
        if model_of(lead).finalizing.get(lead) is not self._units:
            raise RuntimeError(
                "this handle was invalidated: reset_iter_state() or a failed backward has "
                "discarded its reductions"
            )
        self._lead = None
        model_of(lead).finish_finalization(lead)


class FSDPModule(_TorchModule):
    """A module that `fully_shard` has been applied to. It is also an instance of its old class.

    Call the methods alike on every rank.

    Example::

        for i, batch in enumerate(microbatches):
            model.set_requires_gradient_sync(i == len(microbatches) - 1)
            model(batch).loss.backward()
    """

    # It derives from torch's class because libraries recognise a sharded model by that. The old
    # class comes after FSDP<Name>, this class and torch's.
    _orig_cls_mro_index = 3

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Build a plain module of the old class, as slicing an `nn.Sequential` expects."""
        return fsdp2.plain_class(cls)(*args, **kwargs)

    @_compat.hide_from_compiler
    def unshard(self, async_op: bool = False) -> torch.distributed.fsdp.UnshardHandle | None:
        """Gather this unit's parameters, in their compute dtypes. Units below it stay as they are.

        With `async_op` it returns a handle to wait on; the unit's forward also waits for it.

        Example::

            model.unshard()
            weight = model.head.weight.clone()
            model.reshard()
        """
        unit = _unit(self)
        unit.start_unshard()
        if async_op:
            return _UnshardHandle(unit)
        unit.finish_unshard()
        return None

    @_compat.hide_from_compiler
    def reshard(self) -> None:
        """Free this unit's gathered parameters, and give its modules the shards back."""
        unit = _unit(self)
        unit.reshard()
        model_of(unit).free_spares()

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        """Set whether resharding keeps the gathered parameters' memory, and so their addresses.

        Their values are gathered afresh all the same.
        """
        for unit in _units(self, recurse):
            unit.configure(keep_storage=bool(keep))
            if not keep and not unit.has_copy:
                for bucket in unit.buckets:
                    bucket.free_storage()
                model_of(unit).free_spares()

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """Set whether backward reduces gradients over the ranks.

        Without sync they add up on each rank, whole and in the reduce dtype, and `.grad` does not
        show them until the next backward with sync, a clipping or a step. `zero_grad()` drops them.
        """
        for unit in _units(self, recurse):
            sync = bool(requires_gradient_sync)
            unit.configure(sync=sync, all_reduce=sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """On a 2-D mesh, set whether backward also reduces gradients over the replicas.

        Without that they add up as shards, in the reduce dtype, and `.grad` does not show them yet.
        """
        for unit in _units(self, recurse):
            unit.configure(all_reduce=bool(requires_all_reduce))

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Set whether forward frees the gathered parameters, which backward then gathers again."""
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward must be a bool, not {reshard_after_forward!r}")
        for unit in _units(self, recurse):
            unit.configure(reshard_after_forward=reshard_after_forward)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """Set whether backward frees the gathered parameters.

        Keeping them saves the next microbatch a gather. An optimizer step frees them in any case.
        """
        for unit in _units(self, recurse):
            unit.configure(reshard_after_backward=bool(reshard_after_backward))

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Set whether backward gathers this unit. An embedding's backward does not read it."""
        _unit(self).configure(gathers_in_backward=bool(unshard_in_backward))

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Set whether the next backward is the step's last, for the whole model.

        The last one gives its working memory back; the others keep it for the next microbatch.
        """
        model_of(_unit(self)).is_last_backward = bool(is_last_backward)

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Set whether a step's backwards end with `finalize_backward`. For the root.

        While they do, `set_is_last_backward` is not heeded.
        """
        lead = _lead(self, "set_manual_backward_finalization")
        if bool(enabled) != lead.options.manual and (
            _compat.in_backward() or lead in model_of(lead).unfinalized
        ):
            raise RuntimeError(
                "set_manual_backward_finalization cannot change mode during backward, or after "
                "backward starts; call finalize_backward() or reset_iter_state() first"
            )
        lead.options.manual = bool(enabled)

    @overload
    def finalize_backward(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def finalize_backward(self, *, async_op: Literal[True]) -> fsdp2.GradientReductionHandle: ...
    @overload
    def finalize_backward(self, *, async_op: bool) -> fsdp2.GradientReductionHandle | None: ...
    @_compat.hide_from_compiler
    def finalize_backward(self, *, async_op: bool = False) -> fsdp2.GradientReductionHandle | None:
        """End a step's backwards: reduce and reshard, as the settings now say. For the root.

        With `async_op` it returns a handle. Wait on that before you use the gradients or the model.

        Example::

            model.set_manual_backward_finalization(True)
            model.set_requires_gradient_sync(False)
            for batch in microbatches:
                model(batch).loss.backward()
            model.set_requires_gradient_sync(True)
            model.finalize_backward()
        """
        lead = _lead(self, "finalize_backward")
        if model_of(lead).stream is None:  # nothing has run
            return fsdp2.GradientReductionHandle() if async_op else None
        if not lead.options.manual:
            raise RuntimeError(
                "finalize_backward requires manual backward finalization; call "
                "set_manual_backward_finalization(True) before the forward"
            )
        if _compat.in_backward():
            raise RuntimeError("finalize_backward must be called after backward completes")
        handle = _ReductionHandle(lead)
        if async_op:
            return handle
        handle.wait()
        return None

    def set_gradient_divide_factor(self, factor: float, *, recurse: bool = False) -> None:
        """Divide the sum of the ranks' gradients by `factor`, instead of by the number of ranks.

        It applies to this unit's own parameters, and with `recurse` to the units below it too. A
        unit without parameters passes it on to those below it that have no factor of their own.

        Example::

            model.set_gradient_divide_factor(tokens_in_global_batch, recurse=True)
        """
        if isinstance(factor, torch.Tensor) and factor.numel() == 1:
            factor = factor.item()
        if factor is not None and not isinstance(factor, numbers.Real):
            raise TypeError(f"the gradient divide factor must be a number, not {factor!r}")
        if factor is not None and not (factor > 0 and math.isfinite(factor)):
            raise ValueError(
                f"the gradient divide factor must be positive and finite, not {factor}"
            )
        own = _unit(self)
        passes_on = not recurse and not any(own.slots())
        for unit in _units(self, recurse or passes_on):
            inherits = passes_on and unit is not own
            if not inherits or unit.options.divisor is None or unit.options.inherits_divisor:
                unit.configure(divisor=factor, inherits_divisor=inherits)

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """Torch's older name for `set_gradient_divide_factor`."""
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Require that collectives only sum. They always do: fsdpc divides in its own kernel."""

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Allow ranks to use different parameters. That is always allowed.

        A parameter counts as zero on the ranks that did not use it, and keeps `grad=None` if no
        rank did.
        """

    def reset_iter_state(self) -> None:
        """Drop what an unfinished step left behind, unsynced gradients included. For the root."""
        lead = _lead(self, "reset_iter_state")
        model_of(lead).reset(_led_by(lead))

    # ---- Overlap. Over shared memory it needs a core to spare.

    def set_modules_to_forward_prefetch(self, modules: Iterable[_TorchModule]) -> None:
        """Start these units' gathers when this one's forward begins.

        An empty list restores the default: the unit that came next in the last forward.
        """
        _unit(self).forward_prefetch = tuple(map(_unit, modules))

    def set_modules_to_backward_prefetch(self, modules: Iterable[_TorchModule]) -> None:
        """The same for backward."""
        _unit(self).backward_prefetch = tuple(map(_unit, modules))

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """Set how many units' reductions may be under way at once; the model obeys its largest."""
        if isinstance(max_input_buffers, bool) or not isinstance(max_input_buffers, int):
            raise TypeError(f"max_input_buffers must be an int, not {max_input_buffers!r}")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers must be positive, not {max_input_buffers}")
        for unit in _units(self, recurse):
            unit.configure(open_reductions=max_input_buffers)
        model_of(_unit(self)).count_open_reductions()

    def set_post_optim_event(self, event: torch.Event | None) -> None:
        """Make the model's next forward wait for an event, such as the end of an optimizer step.

        None, which is what a CPU stream records, leaves nothing to wait for.
        """
        if event is not None and not callable(getattr(event, "wait", None)):
            raise TypeError(f"event must be a torch.Event, not {event!r}")
        model_of(_unit(self)).optimizer_event = event

    def set_unshard_in_current_stream(
        self, unshard_in_current_stream: bool, *, recurse: bool = True
    ) -> None:
        """Set whether forward gathers a unit only when it reaches it, or is asked to prefetch it.

        A gather's memory belongs to the current stream either way.
        """
        for unit in _units(self, recurse):
            unit.configure(in_current_stream=bool(unshard_in_current_stream))

    def _set_unshard_async_op(self, async_op: bool) -> None:
        self.set_unshard_in_current_stream(async_op)

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        """The stream on which gathers fetch offloaded shards: that of the model's last forward."""
        if (stream := model_of(_unit(self)).stream) is None:
            raise RuntimeError(
                "the copy-in stream is chosen at lazy initialization; ask for it after the root "
                "module's first forward"
            )
        return stream  # type: ignore[no-any-return]

    # ---- Collectives of the user's choice. They run on the c10d transport.

    def set_custom_all_gather(self, comm: Any) -> None:
        """Gather by `comm`, which has torch's `AllGather` interface. It is given bytes."""
        _set_custom(_unit(self), "all_gather", comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Reduce by `comm`, which has torch's `ReduceScatter` interface. It is asked for a sum."""
        _set_custom(_unit(self), "reduce_scatter", comm)

    def set_custom_all_reduce(self, comm: Any) -> None:
        """Sum over the replicas by `comm`, which has torch's `AllReduce` interface. None undoes it.

        The shards keep their transport.
        """
        unit = _unit(self)
        if comm is not None and not callable(comm):
            raise TypeError(f"a custom all_reduce must be callable or None, unlike {comm!r}")
        _check_one_mesh(unit, "set_custom_all_reduce")
        buckets = [bucket for bucket in unit.buckets if bucket.shards.params]
        if any(bucket.data.replica_group is None for bucket in buckets):
            raise ValueError(
                f"set_custom_all_reduce requires a replication mesh, which {unit.name} lacks"
            )
        switches = (comm is None) != (unit.options.collectives.all_reduce is None)
        if switches:
            _check_between_steps(unit, "set_custom_all_reduce")
        _change_collectives(unit, all_reduce=comm)

    def set_reduce_scatter_input_fn(
        self, fn: InputFunction | None, /, *, recurse: bool = True
    ) -> None:
        """Have `fn` pack the gradients for their reduction. None leaves that to the engine.

        `fn(gradients, shard_dims=..., world_size=...)` returns a function that fills a flat buffer
        with each rank's padded shards in turn. See `fsdpc.experimental` for an example.
        """
        if fn is not None and not callable(fn):
            raise TypeError(f"the input function must be a function or None, not {fn!r}")
        if fn in (fsdp2.native_input_function, reduce_scatter_input_fn_with_native_copy):
            fn = None  # the engine's kernel is that direct copy
        units = _units(self, recurse)
        for unit in units:
            if fn is not None and unit.options.input_function is None:
                _check_between_steps(unit, "set_reduce_scatter_input_fn")
        for unit in units:
            unit.configure(input_function=fn)

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Set whether collectives use buffers from the process group's allocator, if it has one."""
        make = fsdp2.collectives_on_group_memory if enable else None
        _set_pairs(_unit(self), "set_allocate_memory_from_process_group_for_comm", make)

    def set_symm_mem_for_comm(self, backend: Literal["NCCL"] = "NCCL") -> None:
        """Make collectives use buffers in torch's symmetric memory. Only for GPUs."""
        unit = _unit(self)
        if not devices.has_symmetric_memory(unit.data.device):
            raise ValueError(f"symmetric memory needs a CUDA mesh, not {unit.data.mesh}")
        make = functools.partial(fsdp2.collectives_on_symmetric_memory, backend=backend)
        _set_pairs(unit, "set_symm_mem_for_comm", make)

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        """Set whether reductions get a process group of their own, so that gathers overlap them."""
        for unit in _units(self, recurse):
            _change_collectives(unit, separate_group=bool(enable))

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: torch.cuda.Stream | None = None
    ) -> None:
        """Call `hook` on this unit's reduced gradients, which it may change in place.

        It gets one flat tensor in the reduce dtype, already divided by the factor, before that is
        added to `.grad`. It runs once in a backward. Parameters without a gradient are zeros in
        it, and get a `.grad` only if the hook changes that.

        Example::

            model.set_all_reduce_hook(lambda flat: dist.all_reduce(flat, dist.ReduceOp.AVG, others))
        """
        unit = _unit(self)
        if not callable(hook):
            raise TypeError(f"the hook must be a function, not {hook!r}")
        _check_one_mesh(unit, "set_all_reduce_hook")
        if stream is not None and unit.data.replica_group is not None:
            raise ValueError("a stream cannot be set on a mesh that replicates")
        unit.configure(hook=ResultHook(hook, stream))

    # ---- nn.Module's methods that must see the shards

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        buckets = [bucket for unit in _units(self, recurse=True) for bucket in unit.buckets]
        with contextlib.ExitStack() as stack:
            for bucket in buckets:
                if bucket.face in (_C.SHOWN, _C.LENT_OPENLY):
                    stack.enter_context(bucket.front.aside())
            super().zero_grad(*args, **kwargs)  # type: ignore[misc]

    @_compat.hide_from_compiler
    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        unit = _unit(self)
        convert = cast(nn.Module, super(_TorchModule, self))._apply
        if unit.in_forward:  # it is the gathered parameters that forward means to cast
            return convert(*args, **kwargs)
        for below in _units(self, recurse=True):
            if not below.in_forward:
                below.reshard()
        model_of(unit).free_spares()
        with grad_dtypes_kept(cast(nn.Module, self)):
            result = convert(*args, **kwargs)
        for bucket in unit.buckets:
            bucket.refresh()
        buffers.check_again(cast(nn.Module, self))
        return result

    def _get_fsdp_state(self) -> Any:
        return fsdp2.state_of(cast(nn.Module, self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy_module(cast(nn.Module, self), memo)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise NotImplementedError("a sharded module cannot be pickled; save its state_dict()")


def _check_one_mesh(unit: Unit, setter: str) -> None:
    found = {(g.data.shard_group, g.data.replica_group) for g in unit.buckets if g.shards.params}
    if len(found) > 1:
        raise ValueError(f"{setter} cannot serve {unit.name}, whose parameters have several meshes")


def _check_between_steps(unit: Unit, setter: str) -> None:
    if any(bucket.reducer.unsynced or bucket.reducer.reducing for bucket in unit.buckets):
        raise RuntimeError(f"{unit.name} has gradients on their way; call {setter} between steps")


def _change_collectives(unit: Unit, **changes: Any) -> None:
    unit.configure(collectives=dataclasses.replace(unit.options.collectives, **changes))


def _set_custom(unit: Unit, which: str, comm: Any) -> None:
    if not (callable(comm) and hasattr(comm, "allocate")):
        raise TypeError(f"a custom {which} must be callable and have allocate(), unlike {comm!r}")
    _check_one_mesh(unit, f"set_custom_{which}")
    _change_collectives(unit, **{which: comm})


def _set_pairs(
    unit: Unit, setter: str, make: Callable[[dist.ProcessGroup], tuple[Any, Any]] | None
) -> None:
    chosen = unit.options.collectives
    if chosen.all_gather is not None or chosen.reduce_scatter is not None:
        raise ValueError(f"{setter} cannot follow a custom collective on {unit.name}")
    if chosen.source not in (None, setter):
        raise ValueError(f"{setter} cannot follow {chosen.source} on {unit.name}")
    pairs = {}
    for peers in (bucket.comm.peers for bucket in unit.buckets):
        if make is not None and peers.world > 1 and peers.names not in pairs:
            pairs[peers.names] = make(peers.group)
    _change_collectives(unit, pairs=pairs, source=None if make is None else setter)


def _unknown(name: str) -> Callable[..., NoReturn]:
    def method(self: FSDPModule, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"torch's FSDPModule.{name} is newer than this version of fsdpc")

    return method


# Any other method of torch's would look for FSDP2's state.
for _name, _member in vars(_TorchModule).items():
    if callable(_member) and _name not in vars(FSDPModule):
        setattr(FSDPModule, _name, _unknown(_name))

_classes: dict[type, type] = {}


def add_methods(module: nn.Module) -> None:
    """Make a module an FSDPModule. Libraries rely on the class being called FSDP<Name>."""
    plain = type(module)
    if plain not in _classes:
        _classes[plain] = type(f"FSDP{plain.__name__}", (FSDPModule, plain), {})
    module.__class__ = _classes[plain]


class _ForwardMethod:
    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method)
        self._module, self._method = module, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        buffers.check(self._module)
        return _unit(self._module).call_method(self._method, *args, **kwargs)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Treat a method of a sharded module as a forward. It does nothing to a plain module.

    Example::

        register_fsdp_forward_method(model, "generate")
    """
    if not isinstance(module, _TorchModule):
        return
    if not isinstance(module, FSDPModule):
        return fsdp2.register_forward_method(module, method_name)
    method = getattr(module, method_name, None)
    if not callable(method):
        raise ValueError(f"{type(module).__name__} has no method {method_name}")
    setattr(module, method_name, _ForwardMethod(module, method))
    return None


def share_comm_ctx(modules: Iterable[_TorchModule]) -> None:
    """Let several models share their streams. Models on one process group always do.

    Example::

        share_comm_ctx([first_stage, second_stage])
    """
    for module in modules:
        _unit(module)
