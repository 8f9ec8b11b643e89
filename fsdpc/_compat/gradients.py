"""Torch's private parts of gradients' hooks, and of custom functions."""

from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor


def in_custom_forward() -> bool:
    """Whether an autograd `Function`'s forward runs, which switches forward-mode gradients off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_hooks(shard: DTensor) -> bool:
    return bool(shard._post_accumulate_grad_hooks)


def run_hooks(shards: Iterable[DTensor]) -> None:
    """Those that autograd would have run, had it delivered the gradients."""
    for shard in shards:
        for hook in list((shard._post_accumulate_grad_hooks or {}).values()):
            hook(shard)
