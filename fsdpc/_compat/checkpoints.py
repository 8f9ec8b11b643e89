"""Which rank's copy of a buffer goes into a distributed checkpoint."""

import dataclasses
import functools
import importlib
from typing import Any


@functools.cache
def save_one_ranks_buffers() -> None:
    """Beside shards, each whole tensor is saved by the first rank that has it.

    Torch takes the ranks' copies for equal and shares out the work, so a checkpoint would have one
    rank's running mean and another's variance.
    """
    planner: Any = importlib.import_module("torch.distributed.checkpoint.default_planner")
    original, kinds = planner.dedup_save_plans, planner.WriteItemType

    @functools.wraps(original)
    def dedup_save_plans(plans: list[Any], *args: Any, **kwargs: Any) -> Any:
        if any(item.type is kinds.SHARD for plan in plans for item in plan.items):
            saved: set[Any] = set()
            plans = list(plans)
            for i, plan in enumerate(plans):
                items = [item for item in plan.items if item.index not in saved]
                saved.update(item.index for item in items if item.type is kinds.TENSOR)
                plans[i] = dataclasses.replace(plan, items=items)
        return original(plans, *args, **kwargs)

    planner.dedup_save_plans = dedup_save_plans
