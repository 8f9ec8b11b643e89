"""An optimizer that steps this rank's shards in the engine, a whole parameter group per call."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fsdpc import _compat
from fsdpc._compat import optimizers
from fsdpc.optim import adamw

__all__ = ["AdamW"]


class AdamW(optimizers.ScalesItsGradients, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the same arguments and state dict, and a faster step.

    It takes any mix of sharded, tensor-parallel and plain parameters::

        fully_shard(model)
        optimizer = fsdpc.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0.1)
        model(batch).mean().backward()
        optimizer.step()

    `foreach`, `fused` and `capturable` choose among torch's implementations. Here one fused kernel
    serves them all, and they only travel in the state dict. `differentiable=True` is refused.

    Values of 16 bits are rounded stochastically, so that small updates count on average. List the
    parameters in the same order on every rank. The moments of an fp16 parameter are bf16.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with settings of their own: `{"params": head.parameters(), "lr": 0.1}`."""
        if isinstance(param_group, dict):
            _refuse_unsupported(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this optimizer or torch's saved: `optimizer.load_state_dict(saved)`."""
        with adamw.keeping_moments_exact(self):
            super().load_state_dict(state_dict)

    @functools.cached_property
    def _places(self) -> adamw.KnownPlaces:
        return {}

    @_compat.hide_from_compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure`, run first, returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            batches, first = [], 0
            for number, group in enumerate(self.param_groups):
                _refuse_unsupported(group)
                batches.append(adamw.Batch(number, group, self.state, first, self._places))
                first += len(group["params"])
            skip, scale = self._verdict_of_scaler(), getattr(self, "grad_scale", None)
            for batch in batches:
                batch.step(skip, scale)
        return loss

    def _verdict_of_scaler(self) -> torch.Tensor | float:
        """Whether a scaler has found an overflow. For fsdpc's shards, the ranks have agreed."""
        if (found := getattr(self, "found_inf", None)) is None:
            return 0.0
        return torch.as_tensor(optimizers.locals_of([found])[0], dtype=torch.float64).reshape(1)


def _refuse_unsupported(group: dict[str, Any]) -> None:
    if group["differentiable"]:
        raise NotImplementedError(
            "autograd cannot follow the step of fsdpc.optim.AdamW; "
            "for differentiable=True, use torch.optim.AdamW"
        )
    if not group["decoupled_weight_decay"]:
        raise NotImplementedError(
            "AdamW decouples its weight decay; "
            "for decoupled_weight_decay=False, use torch.optim.Adam"
        )
