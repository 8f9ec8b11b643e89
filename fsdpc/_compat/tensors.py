"""What the engine needs of a tensor, beyond what DLPack can tell it."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch

PLAIN = {torch.Tensor, torch.nn.Parameter}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def strides_of(shape: torch.Size) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return torch.empty(shape, device="meta").stride()


def padded_chunk_shape(shape: torch.Size, dim: int, world: int) -> torch.Size:
    """The shape of the largest shard."""
    return torch.Size(-(-n // world) if d == dim else n for d, n in enumerate(shape))


def is_extended(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that says itself what to gather."""
    has = [hasattr(tensor, f"fsdp_{when}_all_gather") for when in ("pre", "post")]
    if has[0] != has[1]:
        raise ValueError(
            f"{type(tensor).__name__} must define both fsdp_pre_all_gather and "
            "fsdp_post_all_gather, or neither"
        )
    return has[0]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that keeps its values in other tensors."""
    return hasattr(tensor, "__tensor_flatten__")


def check_hooks(tensor: Any, name: str) -> int:
    """Refuse a subclass that cannot say what to gather. Returns how many arguments it wants."""
    if not is_extended(tensor):
        check_plain(tensor, "parameter", name)
    signature = inspect.signature(tensor.fsdp_pre_all_gather)
    if len(signature.parameters) not in (1, 5):
        raise TypeError(
            f"the fsdp_pre_all_gather of {name} must take (mesh) or (mesh, outer_size, "
            f"outer_stride, module, mp_policy), not {signature}"
        )
    return len(signature.parameters)


def check_plain(tensor: torch.Tensor, role: str, name: str) -> None:
    """Refuse a tensor whose values do not simply lie in its storage."""
    if tensor.layout is not torch.strided:
        raise RuntimeError(
            f"{role} {name} is sparse ({tensor.layout}), and fsdpc handles only dense tensors; "
            "for an embedding, pass sparse=False"
        )
    if type(tensor) not in PLAIN:
        raise NotImplementedError(
            f"{role} {name} is a {type(tensor).__name__}; a tensor subclass must define "
            "fsdp_pre_all_gather and fsdp_post_all_gather, or be in ignored_params"
        )
    # A view of freed storage exports its offset as if that were an address.
    count = tensor.numel()
    if count and tensor.untyped_storage().nbytes() < tensor.element_size() * (
        tensor.storage_offset() + (count if tensor.is_contiguous() else 1)
    ):
        raise ValueError(f"{role} {name} has no values: its storage was freed")


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether their values are what their memory holds. DLPack tells the engine the rest."""
    return (
        PLAIN.issuperset(map(type, tensors))
        and not any(map(torch.Tensor.is_neg, tensors))
        and not any(map(torch.Tensor.is_conj, tensors))
    )


def readable(tensor: torch.Tensor, role: str, name: str) -> torch.Tensor:
    """The tensor if the engine can read it as it lies, or else a copy that it can."""
    check_plain(tensor, role, name)
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def by_kind(
    tensors: Iterable[torch.Tensor],
) -> dict[tuple[torch.device, torch.dtype], list[torch.Tensor]]:
    """Lists that torch can work on in one launch."""
    kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return kinds


def imported(result: object) -> torch.Tensor:
    """One of the engine's results, which is a capsule or a tensor already."""
    return result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)
