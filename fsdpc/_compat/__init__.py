"""Every private torch name, and every difference between torch versions, that fsdpc relies on."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import profiler

from fsdpc._compat import required

required.check()

F = TypeVar("F", bound=Callable[..., Any])

# ---- Autograd


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_compiled_backward() -> bool:
    """Whether compiled autograd runs it. That drops the callbacks for the end of a backward."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")  # importing it takes seconds
    return getattr(module, "in_compiled_autograd_region", False)


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def backward_is_selective() -> bool:
    """Inside a node's hook: whether it is `autograd.grad`, or a backward with `inputs`."""
    return not torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]


def call_at_end_of_backward(callback: Callable[[], None]) -> None:
    """If the backward fails, the engine drops `callback` without calling it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def around_backwards(before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """For every backward and `autograd.grad`: the nodes of its roots, and of what it returns."""
    original = torch.autograd._engine_run_backward

    @hide_from_compiler
    def nodes_of(values: Any) -> list[Any]:
        with unseen():  # a root may be a GradientEdge
            return [getattr(each, "grad_fn", getattr(each, "node", None)) for each in values or ()]

    @functools.wraps(original)
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        before(nodes_of(outputs))
        after(nodes_of(gradients := original(outputs, *args, **kwargs)))
        return gradients

    torch.autograd._engine_run_backward = run_backward  # type: ignore[assignment]


# These run for every unit and step, so they are not wrapped in Python functions.

# A number for the running backward, or -1.
current_backward: Callable[[], int] = torch._C._current_graph_task_id
# The one whose hooks are running.
current_node: Callable[[], Any] = torch._C._current_autograd_node  # type: ignore[attr-defined]
# Grows whenever this thread adds a node to an autograd graph.
nodes_recorded: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
# What `nodes_recorded` gave just before a node was made.
number_of: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
# What a view is a view of.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
hooks_of: Callable[[torch.Tensor], Any] = operator.attrgetter("_backward_hooks")
forward_hooks_of: Callable[[torch.nn.Module], Any] = operator.attrgetter("_forward_hooks")
# A context in which a DTensor's `grad` and `requires_grad` cost about what a plain tensor's do.
quick_attributes = torch._C.DisableTorchFunctionSubclass
# One that also hides calls from modes, such as a type checker's.
unseen = torch._C.DisableTorchFunction


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def profiled(label: str, unit: str, work: Callable[..., Any], *args: Any) -> Any:
    """Do the work, under a name in torch's profile if one is being taken."""
    if not profiler._is_profiler_enabled:
        return work(*args)
    with torch.profiler.record_function(f"fsdpc::{label} ({unit})"):
        return work(*args)


def hide_from_compiler(function: F) -> F:
    """As `torch.compiler.disable`, but without its two wrappers, which would slow every hook."""
    assert not hasattr(function, "__wrapped__"), "a wrapper's code serves other functions too"
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP  # this function's frame, and those that it calls
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


# ---- Modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def module_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_running_stats(module: nn.Module) -> bool:
    return (
        isinstance(module, torch.nn.modules.batchnorm._NormBase) and module.running_mean is not None
    )


def mark_as_managed(module: nn.Module) -> None:
    """Set the flags by which Dynamo and Transformers recognise a sharded module."""
    vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


# Under this key a module lists the composable APIs that have been applied to it.
_APPLIED = required.find("torch.distributed._composable.contract", "REGISTRY_KEY")


def is_replicated(module: nn.Module) -> bool:
    """Whether torch's composable `replicate` averages its gradients."""
    return "replicate" in vars(module).get(_APPLIED, ())


def mark_as_sharded(module: nn.Module) -> None:
    """Make torch's composable `replicate` leave a unit alone."""
    vars(module).setdefault(_APPLIED, {})["fully_shard"] = None


@contextlib.contextmanager
def unmanaged(model: nn.Module) -> Iterator[None]:
    """Clear those flags for a while, so that Transformers lets one rank generate alone."""
    flagged = [vars(m) for m in model.modules() if vars(m).get("_is_fsdp_managed_module")]
    for attributes in flagged:
        attributes["_is_fsdp_managed_module"] = False
    try:
        yield
    finally:
        for attributes in flagged:
            attributes["_is_fsdp_managed_module"] = True


def calls_on_stack(module: nn.Module) -> int:
    """How often this thread is inside the module's call, or a method that torch has registered."""
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in ("_call_impl", "wrapped_method"):
            count += frame.f_locals.get("self") is module
        frame = frame.f_back
    return count


# ---- Storage


# Hands a storage's memory to an empty one; tensors keep the storage that they have. Torch 2.12 has
# it, and before that it is None.
move_memory: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    if type(a) is not torch.Tensor:
        a = getattr(a, "_local_tensor", a)
    return a.layout is torch.strided and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


# Without the guard, some operators crash on a tensor whose storage was freed. Torch 2.14 has it,
# and 2.13 only in CUDA builds. Those of 2.11 can set the message, but never clear it.
CAN_GUARD = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")


def forbid_access(storage: torch.UntypedStorage, unit: str) -> None:
    torch._C._set_storage_data_ptr_access_error_msg(
        storage._cdata,
        f"a gathered parameter of {unit} was used after it was resharded; "
        "clone the tensor that you keep, or shard with reshard_after_forward=False",
    )


def allow_access(storage: torch.UntypedStorage) -> None:
    torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
