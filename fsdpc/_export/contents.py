"""What an export consists of: which tensors go into which file, and under what names."""

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdpc import _compat
from fsdpc._compat import devices, fsdp2, huggingface
from fsdpc._export.tensor_file import spec_of
from fsdpc._export.whole import check_layout
from fsdpc._units.tree import units_in

FILE_BYTES = 5 * 10**9  # unless one tensor is larger
# An earlier export's files, which a loader would prefer to the new ones or add to them.
_ADAPTER = r"adapter_model\.(safetensors|bin)|adapter_config\.json"
_MODEL = r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"

Tensors = dict[str, Tensor]


class Piece(NamedTuple):
    """Tensors that must be whole at the same time, each with the dtype to write."""

    sources: dict[str, tuple[Tensor, torch.dtype]]
    convert: Callable[[Tensors], Tensors]  # from their values to what the file holds
    results: Tensors  # of that, on the meta device


class File(NamedTuple):
    name: str
    pieces: list[Piece]
    ties: dict[str, str]  # each name that is left out, with the one that has its values

    @property
    def tensors(self) -> Tensors:
        return {name: each for piece in self.pieces for name, each in piece.results.items()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class Contents(NamedTuple):
    files: list[File]
    texts: dict[str, bytes]  # the other files
    replaces: str  # a pattern for the old files that go
    dropped: list[str]  # trainable parameters that are in no file


def state_of(model: nn.Module) -> dict[str, Any]:
    """Under the names that the model has without its wrappers. Tied entries are one object."""
    with contextlib.ExitStack() as stack:
        for module in (module for unit in units_in(model) for module in unit.modules()):
            stack.enter_context(module.register_state_dict_post_hook(_trim_heap))
        state = model.state_dict(keep_vars=True)
    for path in reversed([*_wrapped(model)]):  # the inner ones first
        start, outer = f"{path}.", path.rpartition(".")[0]
        state = {
            f"{outer}.{name[len(start) :]}".lstrip(".") if name.startswith(start) else name: value
            for name, value in state.items()
        }
    return state


def _trim_heap(*_: object) -> None:
    """Shards that were just loaded have moved into their bucket, and glibc keeps the old pages."""
    devices.trim_heap()


def _wrapped(module: nn.Module, path: str = "") -> Iterator[str]:
    """The paths in the state dict whose last part a wrapper has added."""
    inner = huggingface.wrapped_by(module)
    for name, child in _compat.module_table(module).items():
        if child is not None:
            hidden = child is inner and huggingface.hides_its_name(module)
            below = path if hidden else f"{path}.{name}".lstrip(".")
            if child is inner and not hidden:
                yield below
            yield from _wrapped(child, below)


@contextlib.contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """Without wrappers and FSDP classes, since Transformers goes by modules' paths and classes."""

    def core(module: nn.Module) -> nn.Module:
        return module if (inner := huggingface.wrapped_by(module)) is None else core(inner)

    with contextlib.ExitStack() as stack:
        for module in list(model.modules()):
            if huggingface.is_pretrained(module):
                stack.callback(setattr, module, "__class__", type(module))
                module.__class__ = fsdp2.plain_class(type(module))
            table = _compat.module_table(module)
            for name, child in table.items():
                if child is not None and core(module) is module and core(child) is not child:
                    stack.callback(table.__setitem__, name, child)
                    table[name] = core(child)
        yield core(model)


def contents_of(model: nn.Module, state: dict[str, Any], dtype: torch.dtype | None) -> Contents:
    left = {}
    with tempfile.TemporaryDirectory() as scratch:
        if adapters := huggingface.adapters_of(model):
            files, replaces = [], _ADAPTER
            left = {id(t): name for name, t in state.items() if getattr(t, "requires_grad", False)}
            for adapter, place in adapters.items():
                tensors = huggingface.adapter_state(model, adapter, state)
                pieces = [_renamed(name, name, each, dtype) for name, each in tensors.items()]
                for each in tensors.values():
                    left.pop(id(each), None)
                files.append(File(str(Path(place, "adapter_model.safetensors")), pieces, {}))
                huggingface.save_adapter_config(model, adapter, Path(scratch, place))
        else:
            replaces = f"{_MODEL}|{_ADAPTER}"
            if huggingface.is_pretrained(model):
                files = _split(_pretrained(model, state, dtype), {})
                huggingface.save_configs(model, dtype, Path(scratch))
            else:
                files = _split(*_plain(state, dtype))
            Path(scratch, "model.safetensors.index.json").write_text(_index(files))
        paths = [path for path in Path(scratch).rglob("*") if path.is_file()]
        texts = {str(path.relative_to(scratch)): path.read_bytes() for path in paths}
    # PEFT may store a copy of an adapter's own weight, or what it has computed from that.
    dropped = [name for name in left.values() if adapters.keys().isdisjoint(name.split("."))]
    return Contents(files, texts, replaces, dropped)


def hides_base(model: nn.Module, folder: Path) -> str | None:
    """The adapter's base, if Transformers would take a model in the folder in its place."""
    if not (base := huggingface.base_of(model)):
        return None
    has_model = any(re.fullmatch(_MODEL, path.name) for path in folder.iterdir())
    return base if has_model and Path(base).resolve() != folder.resolve() else None


def _plain(state: dict[str, Any], dtype: torch.dtype | None) -> tuple[list[Piece], dict[str, str]]:
    pieces, ties = [], {}
    first: dict[object, str] = {}
    for name, tensor in state.items():
        piece = _renamed(name, name, tensor, dtype)
        if (kept := first.setdefault(_identity(tensor), name)) == name:
            pieces.append(piece)
        else:
            ties[name] = kept
    return pieces, ties


def _pretrained(model: nn.Module, state: dict[str, Any], dtype: torch.dtype | None) -> list[Piece]:
    """A tie that `from_pretrained` would not make again is written twice."""
    huggingface.check_pretrained(model)
    left_out = huggingface.unsaved_names(model) | {
        name
        for name, kept in huggingface.ties_of(model).items()
        if name in state and kept in state and _identity(state[name]) == _identity(state[kept])
    }
    sources = {
        name: _source(name, tensor, huggingface.dtype_for(model, name, dtype))
        for name, tensor in state.items()
        if name not in left_out
    }
    metas = {name: _meta(*source) for name, source in sources.items()}
    renames, groups = huggingface.conversions(model, metas)
    pieces = [_renamed(name, stored, *sources[name]) for name, stored in renames.items()]
    convert = functools.partial(huggingface.convert, model)
    for names in groups:
        results = convert({name: metas[name] for name in names})
        pieces.append(Piece({name: sources[name] for name in names}, convert, results))
    return pieces


def _renamed(name: str, stored: str, tensor: Any, dtype: torch.dtype | None) -> Piece:
    source = _source(name, tensor, dtype)
    return Piece({name: source}, lambda wholes: {stored: wholes[name]}, {stored: _meta(*source)})


def _source(name: str, tensor: Any, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_quantized:
        raise ValueError(
            f"{name} is not a dense tensor, which is all that safetensors holds; "
            "use torch.distributed.checkpoint"
        )
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no values yet; load or initialise the model first")
    check_layout(name, tensor)
    dtype = dtype if dtype is not None and tensor.dtype.is_floating_point else tensor.dtype
    try:
        spec_of(dtype)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return tensor, dtype


def _meta(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def _identity(tensor: Tensor) -> object:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def _split(pieces: list[Piece], ties: dict[str, str]) -> list[File]:
    parts: list[list[Piece]] = [[]]
    filled = 0
    for piece in pieces:
        nbytes = sum(tensor.nbytes for tensor in piece.results.values())
        if filled and filled + nbytes > FILE_BYTES:
            parts.append([])
            filled = 0
        parts[-1].append(piece)
        filled += nbytes
    if len(parts) == 1:
        return [File("model.safetensors", pieces, ties)]
    name = f"model-{{:05}}-of-{len(parts):05}.safetensors"
    return [File(name.format(i), part, ties) for i, part in enumerate(parts, 1)]


def _index(files: list[File]) -> str:
    index = {
        "metadata": {"total_size": sum(file.nbytes for file in files)},
        "weight_map": {name: file.name for file in files for name in file.tensors},
    }
    return json.dumps(index, indent=2, sort_keys=True) + "\n"
