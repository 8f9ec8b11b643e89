"""What `_C.Roster` needs of torch to read a group's shards and hand them their gradients."""

from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor

from fsdpc._compat import quick_attributes

# In the order of csrc/python/roster.c. DTensor's __init__ does nothing, so __new__ is enough.
TORCH = (
    quick_attributes,
    DTensor,
    DTensor.__new__,
    "_local_tensor",
    "_spec",
    "_base",
    "_post_accumulate_grad_hooks",
    "_version",
    "__torch_function__",
)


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
