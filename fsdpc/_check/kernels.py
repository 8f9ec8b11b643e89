"""Each kernel bit for bit against the CPU, and its speed beside the device's own copy."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdpc import _C
from fsdpc._check.rank import Rank
from fsdpc._check.results import Figure, WrongValue
from fsdpc._check.timing import median_seconds
from fsdpc._compat import devices

TARGET = 85  # per cent of a card's copy bandwidth
# On a card, many waves of blocks are checked, and each timed array is larger than any cache.
LARGEST_CHECKED = {"cuda": (1 << 23) + 5, "cpu": (1 << 17) + 5}
TIMED = {"cuda": 1 << 27, "cpu": 1 << 21}
REPEATS = {"cuda": 20, "cpu": 2}

_COUNTS = (1, 7, 257, 8199)  # around the widths of a vector, a block and a tile
_MARGIN = 256  # elements on each side of an array, which must stay as they are
_SPECIAL = (0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8)
_FP32, _BF16, _BYTE = torch.float32, torch.bfloat16, torch.uint8


@dataclass(frozen=True)
class Kernel:
    name: str
    dtypes: tuple[torch.dtype, ...]  # of its arrays
    moved: int  # bytes read and written for each element
    run: Callable[..., object]  # on the device, the arrays, and AdamW's step
    oracle: Callable[..., object]  # on the arrays, which lie on the CPU


def _convert(device: _C.Device, target: Tensor, source: Tensor, step: Tensor) -> None:
    device.convert(target, source)


def _widen(device: _C.Device, target: Tensor, source: Tensor, step: Tensor) -> None:
    device.sum(target, (source,), "float32", 8.0, False)


def _average_in_bf16(device: _C.Device, target: Tensor, source: Tensor, step: Tensor) -> None:
    device.sum(target, (source,), "bfloat16", 8.0, False)


def _accumulate(device: _C.Device, target: Tensor, source: Tensor, step: Tensor) -> None:
    device.sum(target, (source,), "float32", 3.0, True)


def _adamw(device: _C.Device, *arrays: Tensor) -> None:
    param, grad, mean, square, step = ((array,) for array in arrays)
    settings = 1e-3, 0.875, 0.96875, 1e-8, 0.1, False, 0.0
    place = 3, 1000, 2048, 6144  # a quarter of the columns
    device.adamw(param, grad, mean, square, (), step, (place,), *settings)


def _widen_in_torch(target: Tensor, source: Tensor) -> None:
    target.copy_(source.float() / 8)


def _average_in_torch(target: Tensor, source: Tensor) -> None:
    target.copy_(source / 8)


def _accumulate_in_torch(target: Tensor, source: Tensor) -> None:
    target.add_(source / torch.full_like(source, 3))


def _reference_adamw(*arrays: Tensor) -> None:
    """The plain loops that define the bits. The training stages compare with torch's AdamW."""
    _adamw(_C.Device("reference"), *arrays, torch.ones(()))


KERNELS = (
    Kernel("pack fp32 as bf16", (_BF16, _FP32), 6, _convert, Tensor.copy_),
    Kernel("copy bytes", (_BYTE, _BYTE), 2, _convert, Tensor.copy_),
    Kernel("sum bf16 into fp32", (_FP32, _BF16), 6, _widen, _widen_in_torch),
    Kernel("sum in bf16", (_BF16, _BF16), 4, _average_in_bf16, _average_in_torch),
    Kernel("sum in bf16, kept in fp32", (_FP32, _BF16), 6, _average_in_bf16, _average_in_torch),
    Kernel("sum fp32 onto fp32", (_FP32, _FP32), 12, _accumulate, _accumulate_in_torch),
    Kernel("AdamW in fp32", (_FP32,) * 4, 28, _adamw, _reference_adamw),
    Kernel("AdamW in bf16", (_BF16,) * 4, 14, _adamw, _reference_adamw),
)


def check(rank: Rank) -> None:
    torch.manual_seed(0)
    device = rank.device
    with rank.case("the device's own copy") as figures:
        source = torch.rand(TIMED[device.type], device=device)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        copy_rate = 2 * source.nbytes / _seconds(rank, copy)
        figures.append(Figure("moves", copy_rate / 1e9, "GB/s"))
    for kernel in KERNELS:
        with rank.case(kernel.name) as figures:
            for count in (*_COUNTS, LARGEST_CHECKED[device.type]):
                for offset in 0, 1:
                    _compare(kernel, device, count, offset)
            rate = _rate(rank, kernel)
            share = Figure("share of the copy", 100 * rate / copy_rate, "%")
            if rank.on_card:
                share.target, share.met = f"{TARGET}% or more", 100 * rate >= TARGET * copy_rate
            figures += [Figure("moves", rate / 1e9, "GB/s"), share]


def _arrays(kernel: Kernel, count: int, device: torch.device) -> list[Tensor]:
    arrays = [
        torch.randint(256, (count,), dtype=dtype, device=device)
        if dtype == _BYTE
        else torch.randn(count, device=device).to(dtype)
        for dtype in kernel.dtypes
    ]
    for square in arrays[3:]:
        square.abs_()
    return arrays


def _compare(kernel: Kernel, device: torch.device, count: int, offset: int) -> None:
    inside = slice(_MARGIN + offset, _MARGIN + offset + count)
    rooms = _arrays(kernel, inside.stop + _MARGIN, device)
    if count > len(_SPECIAL) and rooms[1].is_floating_point():
        rooms[1][inside][: len(_SPECIAL)] = torch.tensor(_SPECIAL, device=device)
    wanted = [room.to("cpu", copy=True) for room in rooms]
    kernel.oracle(*(room[inside] for room in wanted))
    step = torch.ones((), device=device)
    kernel.run(devices.open_device(device), *(room[inside] for room in rooms), step)

    for number, (room, want) in enumerate(zip(rooms, wanted, strict=True)):
        got = room.cpu()
        same = (got == want) & (got.signbit() == want.signbit()) | got.isnan() & want.isnan()
        if not same.all():
            wrong = (~same).nonzero().flatten()
            first = int(wrong[0])
            raise WrongValue(
                f"array {number}, of {count} elements at offset {offset}, has {len(wrong)} wrong; "
                f"element {first - inside.start} is {got[first].item()}, not {want[first].item()}"
            )


def _rate(rank: Rank, kernel: Kernel) -> float:
    """In bytes a second."""
    count = TIMED[rank.device.type] * (4 if kernel.dtypes[0] == _BYTE else 1)
    arrays = _arrays(kernel, count, rank.device)
    step = torch.ones((), device=rank.device)
    run = functools.partial(kernel.run, devices.open_device(rank.device), *arrays, step)
    return kernel.moved * count / _seconds(rank, run)


def _seconds(rank: Rank, run: Callable[[], object]) -> float:
    synchronize, repeats = rank.module.synchronize, REPEATS[rank.device.type]
    return median_seconds({"": run}, repeats, synchronize, synchronize, turns=5)[""]
