"""The private torch names that fsdpc cannot do without, checked before any of them is used."""

import importlib
from typing import Any

import torch

# By module. A test keeps this complete.
NAMES = {
    "torch": """
        _C._are_functorch_transforms_active
        _C._autograd._get_current_graph_task_keep_graph
        autograd._is_checkpoint_valid
        _C._autograd._unsafe_set_version_counter
        _C._current_autograd_node
        _C._current_graph_task_id
        _C._disabled_torch_function_impl
        _C._dynamo.eval_frame._FrameAction
        _C._dynamo.eval_frame._FrameExecStrategy
        _C._dynamo.eval_frame.set_code_exec_strategy
        _C._functorch.get_unwrapped
        _C._functorch.is_functorch_wrapped_tensor
        _C._functorch.is_legacy_batchedtensor
        _C._functorch.maybe_get_level
        _C._functorch.peek_interpreter_stack
        _C._functorch.pop_dynamic_layer_stack
        _C._functorch.push_dynamic_layer_stack
        _C._functorch.TransformType.Jvp
        _C._get_dispatch_mode
        _C._increment_version
        _C._is_alias_of
        _C._is_fwd_grad_enabled
        _C._is_torch_function_enabled
        _C._len_torch_dispatch_stack
        _C._TorchDispatchModeKey.PROXY
        _C.DisableTorchFunction
        _C.DisableTorchFunctionSubclass
        _foreach_div_
        _foreach_mul_
        _foreach_norm
        _ops.OpOverloadPacket
        autograd._engine_run_backward
        autograd._get_sequence_nr
        autograd.forward_ad._current_level
        autograd.profiler._is_profiler_enabled
        autograd.Variable._execution_engine.queue_callback
        nn.Module._apply
        nn.Module._call_impl
        nn.modules.batchnorm._NormBase
        overrides._get_overloaded_args
        Tensor._backward_hooks
        Tensor._base
        Tensor._make_wrapper_subclass
        Tensor._post_accumulate_grad_hooks
        Tensor._version
        UntypedStorage._cdata
    """,
    "torch._C._distributed_c10d": "AllgatherOptions",
    "torch._subclasses": "FakeTensor",
    "torch.amp.grad_scaler": "GradScaler._unscale_grads_",
    "torch.distributed": "ProcessGroup._device_types ProcessGroup._get_backend",
    "torch.distributed._composable.contract": "REGISTRY_KEY STATE_KEY",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor",
    "torch.distributed.checkpoint.state_dict": """
        _get_fqns _get_optim_state_dict _init_optim_state _load_optim_state_dict
    """,
    "torch.distributed.device_mesh": "DeviceMesh._concatenate DeviceMesh._flatten",
    "torch.distributed.distributed_c10d": "_get_process_group_store",
    "torch.distributed.fsdp._fully_shard": """
        _fsdp_collectives
        _fully_shard.fully_shard.__wrapped__
        _fully_shard.register_fsdp_forward_method
    """,
    "torch.distributed.tensor": "DTensor._local_tensor DTensor._spec",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta",
    "torch.distributed.tensor.placement_types": "_StridedShard",
    "torch.nn.utils.clip_grad": "_get_total_norm",
    "torch.utils._python_dispatch": "_disable_current_modes TorchDispatchMode",
}
# Used only where they exist.
OPTIONAL = {
    "torch._C._clear_storage_data_ptr_access_error_msg",
    "torch._C._set_storage_data_ptr_access_error_msg",
}


def find(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def check() -> None:
    missing = []
    for module, names in NAMES.items():
        for name in names.split():
            try:
                find(module, name)
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    if missing:
        raise ImportError(
            f"this version of fsdpc cannot run on torch {torch.__version__}, which lacks "
            f"{', '.join(missing)}; upgrade fsdpc, or install a torch from 2.11 to 2.16"
        )
