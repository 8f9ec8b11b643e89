"""Arrays and dtypes of any library, as NumPy's. Nothing here imports torch."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fsdpc import _C

Array: TypeAlias = NDArray[Any]

REALS = ("float64", "float32", "bfloat16", "float16")
SUMMABLE = (*REALS, "complex128", "complex64")
_FROM_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_DLPACK_VERSION = (1, 3)


def dtype_name(dtype: Any, what: str) -> str:
    """The name of a dtype that is given as a name, or in NumPy's or torch's way."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in _FROM_ML_DTYPES:
        return dtype
    try:
        if dtype is not None:  # which NumPy takes for float64
            return np.dtype(dtype).name
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{what} must be a dtype or the name of one, not {dtype!r}")


def find_dtype(name: str) -> np.dtype[Any]:
    if name == "complex32":
        raise NotImplementedError("NumPy has no complex32; use complex64")
    if name not in _FROM_ML_DTYPES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"NumPy needs ml_dtypes for {name} arrays: pip install ml_dtypes", name="ml_dtypes"
        ) from None
    return np.dtype(getattr(ml_dtypes, name))


def view_of(value: Any, what: str) -> Array:
    """An array over the same memory, with the same strides. It keeps that memory alive."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, and its mask would be lost; pass its filled()")
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(
            f"{what} must be a NumPy array or have __dlpack__, not be a {type(value).__name__}"
        )
    if hasattr(value, "resolve_neg"):  # torch exports a lazily negated tensor without its sign
        value = value.resolve_neg()
    try:
        try:
            capsule = value.__dlpack__(max_version=_DLPACK_VERSION)
        except TypeError:  # from before DLPack had versions
            capsule = value.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise ValueError(f"{what} cannot be read through DLPack: {error}") from error
    return _C.array_of(capsule, find_dtype, what)


def assign(target: Array, source: Array, what: str) -> None:
    """Copy without broadcasting, and with no cast that drops more than precision."""
    if source.shape != target.shape:
        raise ValueError(f"{what} has shape {source.shape}, but must have {target.shape}")
    if _tier(source.dtype) > _tier(target.dtype):
        raise ValueError(f"{what} is {source.dtype}, which cannot be stored as {target.dtype}")
    if target.dtype.kind in "iu" and source.size and not np.can_cast(source.dtype, target.dtype):
        limits = np.iinfo(target.dtype)
        if int(source.min()) < limits.min or int(source.max()) > limits.max:
            raise ValueError(f"{what} holds numbers that do not fit in {target.dtype}")
    if source.dtype.type is not target.dtype.type and source.dtype.name in _FROM_ML_DTYPES:
        source = source.astype(np.float32)  # ml_dtypes lacks some casts among its own types
    np.copyto(target, source, casting="unsafe")


def _tier(dtype: np.dtype[Any]) -> int:
    """Bools, integers, reals, complex numbers, and then what is not a number."""
    kind = "f" if dtype.name in _FROM_ML_DTYPES else dtype.kind
    return {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}.get(kind, 4)


def aligned_bytes(count: int, alignment: int = 64) -> Array:
    memory = np.empty(count + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + count]
