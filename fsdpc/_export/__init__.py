"""`export`: a model as a folder of safetensors, written by one rank, one tensor at a time."""

import contextlib
import hashlib
import os
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn

from fsdpc import _compat
from fsdpc._compat import groups
from fsdpc._export.contents import Contents, File, contents_of, hides_base, state_of, unwrapped
from fsdpc._export.folder import Stage, staged
from fsdpc._export.party import Party
from fsdpc._export.tensor_file import TensorFile, check_dtype
from fsdpc._export.whole import slab_bytes, whole_of
from fsdpc._units.buffers import unset_in
from fsdpc._units.tree import units_owning


def export(
    model: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None
) -> None:
    """Write a model's weights to a folder as safetensors, without ever holding them all.

    Call it on every rank of the model's mesh. A Transformers model gets its configuration too, and
    of a PEFT model only the adapters are written, so `from_pretrained` opens the folder.

    Args:
        model: A module, sharded by fsdpc, by FSDP2 or not at all.
        folder: Where the first rank writes. A model that is there is replaced in one step, and
            other files stay.
        dtype: What floating-point tensors are cast to. By default each keeps its master dtype.

    Example::

        fsdpc.export(model, "tuned", dtype=torch.bfloat16)
        if dist.get_rank() == 0:
            tokenizer.save_pretrained("tuned")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes an nn.Module, not {type(model).__name__}")
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not {type(folder).__name__}")
    if not os.fspath(folder):
        raise ValueError('folder is empty; pass "." for the current directory')
    if dtype is not None:
        check_dtype(dtype)
    whole = [unit for unit in units_owning(model) if unit.is_suspended]
    if any(unit.casts for unit in whole):
        raise ValueError("the model is gathered with mixed_precision=True; export it outside that")

    path, state, unset = Path(folder), state_of(model), unset_in(model)
    with groups.unobserved(), torch.no_grad():
        party = Party(state.values(), f"export to {path}", alone=bool(whole))
        with unwrapped(model) as plain:
            with party.together():
                if name := next((key for key, each in state.items() if id(each) in unset), None):
                    raise ValueError(f"the buffer {name} has no values; set it after to_empty()")
                contents = contents_of(plain, state, dtype)
            party.compare({"folder": str(path), "dtype": str(dtype), "model": _digest(contents)})
            _write_folder(contents, path, party)
    if party.writes and contents.dropped:
        warnings.warn(
            f"{', '.join(contents.dropped)} can train, but belongs to no adapter and is not in "
            f"{path}; name its module in modules_to_save, or export merge_and_unload()'s result",
            stacklevel=2,
        )
    if party.writes and (base := hides_base(plain, path.resolve())):
        warnings.warn(
            f"{path} also holds a whole model, which Transformers will take for the adapter's base "
            f"in place of {base}; if they differ, remove it or export to another folder",
            stacklevel=2,
        )


def _write_folder(contents: Contents, path: Path, party: Party) -> None:
    progress = _Progress(path, sum(file.nbytes for file in contents.files))
    with contextlib.ExitStack() as stack:
        with party.together():
            stage = stack.enter_context(staged(path)) if party.writes else None
        if stage is not None:
            progress.add(0)
        for file in contents.files:
            _write_file(file, stage, party, progress)
        with party.together():
            if stage is not None:
                stage.commit(contents.texts, contents.replaces)
                stack.close()
                progress.show("done")


def _write_file(file: File, stage: Stage | None, party: Party, progress: "_Progress") -> None:
    sizes = (t.numel() * d.itemsize for piece in file.pieces for t, d in piece.sources.values())
    slab = slab_bytes(max(sizes, default=0))
    with contextlib.ExitStack() as stack:
        with party.together():
            if stage is not None:
                opened = stack.enter_context(stage.open(file.name))
                out = TensorFile(opened, file.tensors, file.ties)
        for piece in file.pieces:
            wholes = {}
            for name, (tensor, dtype) in piece.sources.items():
                with _compat.quick_attributes():
                    wholes[name] = whole_of(tensor, dtype, party, slab)
            with party.together():
                if stage is not None:
                    progress.add(out.write(piece.convert(wholes), slab))
        with party.together():
            if stage is not None:
                out.finish()
                stack.close()


def _digest(contents: Contents) -> str:
    """Of all that decides which collectives follow."""
    described = [
        (name, tensor.shape, dtype, getattr(tensor, "placements", None))
        for file in contents.files
        for piece in file.pieces
        for name, (tensor, dtype) in piece.sources.items()
    ]
    digest = hashlib.sha256(repr(described).encode()).hexdigest()
    return f"{len(described)} tensors, hash {digest:.8}"


class _Progress:
    """On stderr: a line that is redrawn in a terminal, and a new one now and then in a log."""

    def __init__(self, folder: Path, total: int) -> None:
        self._folder, self._total, self._done, self._next = folder, total, 0, 0.0

    def add(self, nbytes: int) -> None:
        self._done += nbytes
        if time.monotonic() >= self._next:
            self.show(f"{self._done / max(self._total, 1):.0%}")

    def show(self, state: str) -> None:
        sizes = f"{self._done / 2**20:,.1f} of {self._total / 2**20:,.1f} MiB"
        with contextlib.suppress(OSError, ValueError, AttributeError):  # nobody is listening
            redraws = sys.stderr.isatty() and state != "done"
            self._next = time.monotonic() + (0.1 if redraws else 5)
            line = f"fsdpc: exporting to {self._folder}: {sizes}, {state}"
            print(line, end="\r" if redraws else "\n", file=sys.stderr, flush=True)
