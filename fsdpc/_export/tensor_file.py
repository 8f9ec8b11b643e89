"""A safetensors file that is filled one tensor at a time. `save_file` needs them all at once."""

import json
from typing import Any, BinaryIO

import torch
from torch import Tensor


def spec_of(dtype: torch.dtype, shape: tuple[int, ...] = ()) -> Any:
    """The format's own description."""
    from safetensors import SafetensorError, TensorSpec  # an offline machine trains without it

    try:
        return TensorSpec(dtype=str(dtype).split(".")[1], shape=shape, data_ptr=0, data_len=0)
    except SafetensorError:
        raise ValueError(f"safetensors cannot hold {dtype}") from None


def check_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype or None, not {dtype!r}")
    if not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating-point one, not {dtype}")
    spec_of(dtype)


class TensorFile:
    def __init__(self, file: BinaryIO, tensors: dict[str, Tensor], ties: dict[str, str]) -> None:
        """`tensors` only describe what is to come."""
        header: dict[str, Any] = {"__metadata__": {**ties, "format": "pt"}}
        self._file, self._due, end = file, {}, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # aligned
            spec, start, end = spec_of(tensor.dtype, tensor.shape), end, end + tensor.nbytes
            header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [start, end]}
            self._due[name] = start, tensor.shape, tensor.dtype
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text

    def write(self, tensors: dict[str, Tensor], slab: int) -> int:
        """Returns the number of bytes. A strided tensor is copied about `slab` bytes at a time."""
        for name, tensor in tensors.items():
            start, shape, dtype = self._due.pop(name)
            assert (tensor.shape, tensor.dtype) == (shape, dtype), f"{name} is not as planned"
            if tensor.numel():
                self._file.seek(len(self._header) + start)
                for part in torch.atleast_1d(tensor.squeeze()).chunk(-(-tensor.nbytes // slab)):
                    flat = part.contiguous().as_strided((part.numel(),), (1,))
                    self._file.write(flat.view(torch.uint8).numpy().data)
        return sum(tensor.nbytes for tensor in tensors.values())

    def finish(self) -> None:
        """The header comes last, so that nothing opens a file with holes."""
        from safetensors import safe_open

        assert not self._due, f"{list(self._due)} were not written"
        self._file.seek(0)
        self._file.write(self._header)
        self._file.flush()
        with safe_open(self._file.name, "numpy"):  # which checks the header against the size
            pass
