"""How Transformers and PEFT store a model, and the wrappers that hide one from them.

Neither library is imported unless the model is theirs.
"""

import copy
import functools
import importlib
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fsdpc._compat.fsdp2 import plain_class

Tensors = dict[str, Tensor]


def _is_a(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


# ---- Wrappers


def hides_its_name(module: nn.Module) -> bool:
    """Whether it is a wrapper that adds nothing to the names in a state dict."""
    home = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
    return _is_a(module, home, "ActivationWrapper")


def wrapped_by(module: nn.Module) -> nn.Module | None:
    if hides_its_name(module):
        return module._modules["_checkpoint_wrapped_module"]
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return module.module
    return module._modules.get("_orig_mod")  # torch.compile's


# ---- Transformers


def is_pretrained(model: nn.Module) -> bool:
    return _is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def check_pretrained(model: Any) -> None:
    """Raises if `from_pretrained` could not rebuild it from its state dict."""
    if not hasattr(model, "get_expanded_tied_weights_keys"):
        raise ValueError("export needs Transformers 5; upgrade it")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("the model is quantized; call its save_pretrained inside fsdpc.gathered")
    if getattr(getattr(model.config, "distributed_config", None), "pp_size", 1) > 1:
        raise ValueError("this rank has one stage of a pipeline; use torch.distributed.checkpoint")


def ties_of(model: Any) -> dict[str, str]:
    """The names that loading fills from another."""
    return model.get_expanded_tied_weights_keys(all_submodels=True)


def unsaved_names(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def dtype_for(model: Any, name: str, dtype: torch.dtype | None) -> torch.dtype | None:
    """Some tensors are loaded as fp32 whatever the model's dtype, so they are not rounded."""
    kept = any(re.search(glob.replace("*", ".*"), name) for glob in model._get_dtype_plan(dtype))
    return None if kept else dtype


class _Views(TorchFunctionMode):
    """Leaves out the copies that only make a tensor contiguous."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        if func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


def convert(model: Any, tensors: Tensors) -> Tensors:
    """From the module's tensors to the file's, which are views of them where they can be."""
    loading = importlib.import_module("transformers.core_model_loading")
    with _Views():
        return loading.revert_weight_conversion(model, tensors)


def conversions(model: Any, metas: Tensors) -> tuple[dict[str, str], list[list[str]]]:
    """The file's name of each tensor that is stored as it is, and the others, in groups.

    A group is split, fused or permuted as one.
    """
    if (rules := getattr(model, "_weight_conversions", None)) is None:
        mapping = importlib.import_module("transformers.conversion_mapping")
        rules = mapping.get_model_conversion_mapping(model, add_legacy=False)
    rules = [rule.reverse_transform() for rule in rules[::-1] if hasattr(rule, "operations")]
    groups: dict[str | None, list[str]] = {None: []}
    for name in metas:
        matches = (rule.rename_source_key(name) for rule in rules)
        target = next((target for target, pattern in matches if pattern is not None), None)
        groups.setdefault(target, []).append(name)
    kept = {name: metas[name] for name in groups.pop(None)}
    stored = {id(meta): name for name, meta in convert(model, kept).items()}
    return {name: stored[id(meta)] for name, meta in kept.items()}, list(groups.values())


def save_configs(model: Any, dtype: torch.dtype | None, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    _set_dtype(config, dtype or model.dtype)
    if model._auto_class is not None:  # its code is not Transformers' own
        code = importlib.import_module("transformers.dynamic_module_utils")
        code.custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _set_dtype(part, dtype)


# ---- PEFT


def _is_peft(model: nn.Module) -> bool:
    return _is_a(model, "peft.peft_model", "PeftModel")


def adapters_of(model: Any) -> dict[str, str]:
    """Each adapter's subfolder. They may also have been added to a Transformers model itself."""
    if _is_peft(model):
        names, main = list(model.peft_config), "default"
    elif is_pretrained(model) and (
        tuned := [
            m for m in model.modules() if _is_a(m, "peft.tuners.tuners_utils", "BaseTunerLayer")
        ]
    ):
        if not hasattr(model, "peft_config"):
            inner = next((name for name, m in model.named_modules() if _is_peft(m)), "a part")
            raise ValueError(f"only {inner} has adapters; export that, or merge them first")
        names = list(model.peft_config)
        main = [*tuned[0].active_adapters, *names][0]
    else:
        return {}
    return {name: "" if name == main else name for name in names}


def base_of(model: Any) -> str | None:
    """The base model that the adapter in the folder itself names."""
    main = [name for name, place in adapters_of(model).items() if not place]
    return model.peft_config[main[0]].base_model_name_or_path if main else None


def adapter_state(model: Any, adapter: str, state: dict[str, Any]) -> Tensors:
    """PEFT gathers all that it picks, so it is shown stand-ins, unless it computes with them."""
    peft = importlib.import_module("peft")
    pick = functools.partial(peft.get_peft_model_state_dict, model, adapter_name=adapter)
    shown, real = dict(state), {}
    config = model.peft_config[adapter]
    if not (getattr(config, "save_only_topk_weights", False) or config.peft_type == "ADALORA"):
        for name, tensor in state.items():
            if isinstance(tensor, DTensor):
                shown[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                real[id(shown[name])] = tensor
    prefix = "" if _is_peft(model) else "base_model.model."
    return {prefix + name: real.get(id(each), each) for name, each in pick(shown).items()}


def save_adapter_config(model: Any, adapter: str, folder: Path) -> None:
    config = copy.deepcopy(model.peft_config[adapter])
    base = model.get_base_model() if _is_peft(model) else model
    config.inference_mode = True
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = vars(base).get("name_or_path") or None
    plain = plain_class(type(base))
    mapping = {"base_model_class": plain.__name__, "parent_library": plain.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else mapping)
