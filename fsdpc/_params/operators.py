"""What a torch function does to its operands, as far as shards are concerned."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from fsdpc._compat import overrides


def _names(text: str, form: str = "{}") -> set[str]:
    return {form.format(name) for name in text.split()}


def members(names: Iterable[str], access: str = "__get__") -> frozenset[Any]:
    """What torch passes to a `__torch_function__` for these methods and properties of a tensor."""
    found = [getattr(torch.Tensor, name) for name in names if hasattr(torch.Tensor, name)]
    return frozenset(each if callable(each) else getattr(each, access) for each in found)


# These touch no values.
DESCRIBING = {torch.is_complex, torch.is_floating_point, torch.numel} | members(
    _names(overrides.DESCRIPTIONS)
    | _names("""
        shape dtype device layout ndim names itemsize nbytes grad_fn output_nr retains_grad size
        dim ndimension numel nelement stride storage_offset element_size get_device has_names
        __len__ __hash__ __dir__
    """)
    | _names("leaf cpu cuda meta xpu mps sparse sparse_csr mkldnn quantized nested", "is_{}")
    | _names("contiguous floating_point complex conj neg inference set_to shared", "is_{}")
)
_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_OPERATORS = _names(_ARITHMETIC, "__{}__") | _names(_ARITHMETIC, "__r{}__")
_IN_PLACE_OPERATORS = _names(_ARITHMETIC, "__i{}__")
# These treat each element by itself, or touch none, though torch has not tagged them so.
_ELEMENTWISE = _IN_PLACE_OPERATORS | _names("""
    copy_ fill_ zero_ masked_fill_ constant_ clip_ multiply_ divide_ subtract_ true_divide_
    floor_divide_ negative_ absolute_ square_
""")
_OVERWRITING_DRAWS = _names("""
    normal_ uniform_ bernoulli_ random_ exponential_ cauchy_ geometric_ log_normal_
    kaiming_uniform_ kaiming_normal_ xavier_uniform_ xavier_normal_ trunc_normal_
    rand_like randn_like randint_like
""")
_EXPORTS = _names("item tolist numpy is_nonzero") | _names(
    "float int bool index complex array format", "__{}__"
)
_NO_WRITES = {"requires_grad_", "detach_", "share_memory_", "rename_"}


class Kind(NamedTuple):
    writes: bool  # to its first operand
    is_elementwise: bool
    is_foreach: bool
    is_foreign: bool  # a library's operator, or one with side results: only DTensor can tell
    is_random: bool
    ignores_values: bool  # its first operand gives only a shape
    wants_whole: bool  # DTensor refuses it, or takes plain operands and gives wrong gradients
    exports: bool  # it gives Python the values
    copies: bool  # its result has each element's value, or a function of that
    casts: bool
    selects: bool
    needs_elements: bool  # on every rank, where DTensor runs it


@functools.cache
def kind_of(function: Callable[..., Any]) -> Kind:
    name = getattr(function, "__name__", "").partition(".")[0]
    writes = name.endswith("_") and not name.endswith("__") and name not in _NO_WRITES
    writes = writes or name in _IN_PLACE_OPERATORS or name == "__setitem__"
    tags = overrides.aten_tags(name)
    in_torch = tags is not None or (not hasattr(function, "op") and not hasattr(function, "tags"))
    tags = (tags or set()) | (overrides.aten_tags(name.removesuffix("_")) or set())
    is_random = name in _OVERWRITING_DRAWS or torch.Tag.nondeterministic_seeded in tags
    is_elementwise = name in _ELEMENTWISE or name in _OPERATORS or torch.Tag.pointwise in tags
    return Kind(
        writes,
        not is_random and (is_elementwise or name.startswith(("_foreach_", "_fused_"))),
        name.startswith("_foreach_"),
        not in_torch or name.startswith("_amp_"),
        is_random,
        name in _OVERWRITING_DRAWS,
        name in ("embedding", "embedding_bag", "tolist", "numpy", "__array__", "__format__"),
        name in _EXPORTS,
        name == "clone" or (is_elementwise and not is_random),
        name in ("to", "type", "type_as", "half", "bfloat16", "float", "double"),
        name in ("__getitem__", "narrow", "select"),
        name.removeprefix("arg") in ("max", "min", "amax", "amin", "aminmax"),
    )


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def with_tensors(
    change: Callable[[torch.Tensor], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, with what `change` gives in the place of each tensor."""

    def changed(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(changed, value))
        return change(value) if isinstance(value, torch.Tensor) else value

    return changed(args), {key: changed(value) for key, value in kwargs.items()}
