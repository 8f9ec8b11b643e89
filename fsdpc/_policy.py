"""The mixed-precision policy of a unit."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed.fsdp

_SUPPORTED = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class MixedPrecisionPolicy(torch.distributed.fsdp.MixedPrecisionPolicy):
    """The dtypes that a unit computes and reduces in. Shards keep their own, for the optimizer.

    Attributes:
        param_dtype: What floating-point parameters are cast to for forward and backward. None
            leaves each in its own dtype. A norm layer with running statistics uses theirs.
        reduce_dtype: What gradients are summed as, over ranks and over microbatches without sync.
            None means each parameter's `grad_dtype`, which by default is its own dtype. Gradients
            may arrive in any mix of dtypes.
        output_dtype: What floating-point outputs are cast to, if anything.
        cast_forward_inputs: Whether floating-point inputs are cast to `param_dtype`.
        param_dtype_override_fn: Called once with each parameter, before it is sharded. A dtype
            that it returns takes the place of `param_dtype` for that parameter. Keyword only.

    Example::

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        fully_shard(model, mp_policy=policy)
    """

    param_dtype_override_fn: Callable[[torch.nn.Parameter], torch.dtype | None] | None = field(
        default=None, kw_only=True
    )

    def __post_init__(self) -> None:
        check_policy(self)


def check_policy(policy: torch.distributed.fsdp.MixedPrecisionPolicy) -> None:
    """Refuse a policy, ours or torch's, that cannot be honoured."""
    if not isinstance(policy, torch.distributed.fsdp.MixedPrecisionPolicy):
        raise TypeError(f"mp_policy must be a MixedPrecisionPolicy, not {policy!r}")
    _check_dtype(policy.param_dtype, "param_dtype")
    _check_dtype(policy.reduce_dtype, "reduce_dtype")
    _check_dtype(policy.output_dtype, "output_dtype", by_engine=False)
    override = getattr(policy, "param_dtype_override_fn", None)
    if override is not None and not callable(override):
        raise TypeError(f"param_dtype_override_fn must be a function or None, not {override!r}")


def override_of(
    policy: torch.distributed.fsdp.MixedPrecisionPolicy, param: torch.Tensor, name: str
) -> torch.dtype | None:
    """The compute dtype that the policy gives this one parameter, if any."""
    override = getattr(policy, "param_dtype_override_fn", None)
    dtype = None if override is None else override(param)
    if dtype is param.dtype and not dtype.is_floating_point:
        return None  # such a parameter is never cast
    _check_dtype(dtype, f"param_dtype_override_fn({name})")
    return dtype


def _check_dtype(dtype: object, what: str, by_engine: bool = True) -> None:
    if dtype is None:
        return
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{what} must be a torch.dtype or None, not {dtype!r}")
    if not dtype.is_floating_point:
        raise ValueError(f"{what} must be a floating-point dtype, not {dtype}")
    if by_engine and dtype not in _SUPPORTED:
        raise NotImplementedError(
            f"{what}={dtype} is not supported; use float64, float32, bfloat16 or float16"
        )
