"""Torchtitan's own `main`, with what it expects of a GPU. It knows nothing of fsdpc.

It starts from the same weights on any mesh, and saves the last ones as `$TITAN_RESULT`.
`$TITAN_SETTINGS` has a recipe's name, and the settings that differ from its own.
"""

import importlib
import json
import os
import types

import torch
import torch._utils
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor

torch._utils._get_available_device_type = lambda: "cpu"
vars(torch.cpu).update(
    current_device=lambda: 0,
    empty_cache=lambda: None,
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 34),
    memory_stats=lambda _: {},
    reset_peak_memory_stats=lambda: None,
)


@torch.library.impl("aten::mm.dtype", "cpu")
def mm(a, b, out_dtype):
    return a.to(out_dtype) @ b.to(out_dtype)


@torch.library.impl("aten::addmm.dtype_out", "cpu")
def addmm(total, a, b, out_dtype, *, out):
    return out.copy_(total + a.to(out_dtype) @ b.to(out_dtype))


def all_to_all(received, sent, group):
    """Gloo's takes only parts of one size."""
    sizes, whole = [list(map(len, parts)) for parts in (received, sent)], torch.cat(received)
    dist.all_to_all_single(whole, torch.cat(sent), *sizes, group=group)
    torch._foreach_copy_(received, whole.split(sizes[0]))


def attend(q, k, v, starts, *_, scale=None, enable_gqa=False, **__):
    """Causal within each document. Torch has this kernel only for CUDA."""
    document = torch.bucketize(torch.arange(len(q)), starts, right=True)
    mask = (document[:, None] == document).tril()
    heads = (each.transpose(0, 1).float() for each in (q, k, v))
    options = {"scale": scale, "enable_gqa": enable_gqa}
    result = torch.nn.functional.scaled_dot_product_attention(*heads, mask, **options)
    return result.transpose(0, 1).to(q.dtype).contiguous()


def recipe():
    from torchtitan.components.validator import Validator
    from torchtitan.config.parallelism import ParallelismConfig

    settings = json.loads(os.environ["TITAN_SETTINGS"])
    family = settings["recipe"].split("_")[0]
    make = getattr(
        importlib.import_module(f"torchtitan_recipes.tests.models.{family}"), settings["recipe"]
    )
    config = make(seq_len=32, parallelism=ParallelismConfig(**settings["parallelism"]))
    config.training.steps = 3
    if hasattr(config, "precision"):  # from version 0.5
        config.precision.param_dtype = settings["dtype"]
    else:
        config.training.mixed_precision_param = settings["dtype"]
    config.training.num_tokens_per_train_step = settings.get("tokens", -1)
    if settings.get("typechecking"):
        config.debug.spmd_typechecking, config.model.local_compile_regions = True, []
    config.validator = Validator.Config(freq=2, steps=1, dataloader=config.dataloader)
    return config


def train(trainer):
    [model] = trainer.engine.model_parts
    generator = torch.Generator().manual_seed(0)
    first = {}
    for name, p in model.named_parameters():
        first[name] = torch.randn(p.shape, generator=generator) / 32 + (p.ndim == 1)
        rows = distribute_tensor(first[name], p.device_mesh, p.placements, src_data_rank=None)
        p.detach().copy_(rows)
    for module in (modules := [m for m in model.modules() if isinstance(m, FSDPModule)]):
        module.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale as it sums
    usual_train(trainer)
    changes = {name: p.detach().full_tensor() - first[name] for name, p in model.named_parameters()}
    kinds = {type(m).__mro__[1].__module__ for m in modules}
    if dist.get_rank() == 0:
        torch.save((kinds, changes), os.environ["TITAN_RESULT"])


if __name__ == "__main__":
    from torchtitan.models.common.attention import attention
    from torchtitan.train import Trainer, main

    attention._varlen_attn, dist.all_to_all = attend, all_to_all
    usual_train, Trainer.train = Trainer.train, train
    main()
