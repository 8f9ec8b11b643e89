"""Tables that read well as plain text, and as Markdown."""

from collections.abc import Iterable, Sequence

import torch

from fsdpc._compat.tensors import dtype_name

_SHORT = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def table(rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """The first row is the header. The columns after the first `labels` hold numbers."""
    widths = [max(2, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (width - 1) + (":" if i >= labels else "-") for i, width in enumerate(widths)]
    lines = [
        [cell.rjust(widths[i]) if i >= labels else cell.ljust(widths[i]) for i, cell in row]
        for row in map(enumerate, (rows[0], rule, *rows[1:]))
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def dtypes(found: Iterable[torch.dtype]) -> str:
    names = dict.fromkeys(map(dtype_name, found))
    return "+".join(_SHORT.get(name, name) for name in names) or "-"
