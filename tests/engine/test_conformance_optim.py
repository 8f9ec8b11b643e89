"""Every device's optimizer kernels against the formula, written out in torch's own arithmetic."""

import itertools
import math

import numpy as np
import pytest
import torch
from oracle import BF16, FP16, FP32, FP64
from test_conformance import (
    COMPLEX,
    REALS,
    Placed,
    any_bits,
    any_magnitude,
    as_bytes,
    as_real,
    assert_within,
    on_every_device,
)

from fsdpc import _C

# Around the widths of a vector, of the CPU's pieces, and of a tile.
COUNTS = [0, 1, 3, 4, 7, 8, 9, 17, 255, 257, 1025, 8192, 8197]
# Powers of these betas are exact in fp64 for the steps below, however they are computed.
SETTINGS = {"lr": 0.01, "beta1": 0.875, "beta2": 0.96875, "eps": 1e-8, "decay": 0.1}


# The dtypes of a parameter, its gradient and its moments.
KINDS = [(FP64,) * 3, (FP32,) * 3]
KINDS += [
    (own, *rest) for own in (BF16, FP16) for rest in [(own, BF16), (FP32, BF16), (FP32, FP32)]
]
COMPLEX_KINDS = [(dtype,) * 3 for dtype in COMPLEX]
WORD = 2**32


def hashes(count, step, parameter, first, width, gap):
    key = parameter * WORD + int(np.float32(step).view(np.uint32))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        key = (key ^ key >> shift) * factor % WORD**2
    i = np.arange(count, dtype=np.uint64)
    x = (first % WORD + i + (i // width * gap if gap else 0) + key % WORD) % WORD
    x = ((x ^ x >> 16) * 0x7FEB352D + key // WORD) % WORD
    x = (x ^ x >> 15) * 0x846CA68B % WORD
    return x ^ x >> 16


def dithered(values, dtype, noise):
    """Away from zero if the fraction of a last place and the noise, both below 1, add up to 1."""
    if dtype.itemsize > 2:
        return values.to(dtype)
    info, size = torch.finfo(dtype), values.abs()
    if dtype == FP16:  # its subnormals have 13 bits of fraction too
        size = torch.where(size < info.tiny, size + info.tiny - info.tiny, size)
    binade = torch.frexp(size.double().clamp(min=info.tiny)).exponent - 1
    last_place = torch.ldexp(torch.full_like(size, info.eps, dtype=FP64), binade)
    levels = 2**23 * info.eps
    chance = (torch.from_numpy(noise % WORD / WORD) * levels).floor() / levels
    moved = (size / last_place + chance.view(size.shape)).floor() * last_place
    return torch.where(size < info.max, moved.copysign(values), values).to(dtype)


def stepped(row, step, place, maximize, lr, beta1, beta2, eps, decay):
    """The parameter and its moments after step number `step`, with each operation rounded."""
    own, _, moments, *_ = (tensor.dtype.to_real() for tensor in row)
    working = FP64 if own == FP64 else FP32
    param, grad, mean, square, *peak = (as_real(tensor).to(working) for tensor in row)
    mean = mean * beta1 + (-grad if maximize else grad) * (1 - beta1)
    square = square * beta2 + grad * (1 - beta2) * grad
    # Which of two zeros `maximum` gives differs between torches.
    peak = [torch.where(square == old, old, torch.maximum(square, old)) for old in peak]
    # Torch's own root may be off by one in the last place.
    with np.errstate(invalid="ignore"):
        root = torch.from_numpy(np.sqrt([square, *peak][-1].numpy()))
    denominator = root * (1 / math.sqrt(1 - beta2**step)) + eps
    param = param * (1 - lr * decay) - mean * (lr / (1 - beta1**step)) / denominator
    noise = hashes(param.numel(), step, *place)
    return [
        dithered(param, own, noise),
        as_real(row[1]),
        dithered(mean, moments, noise << 16),
        *(dithered(tensor, moments, noise * 0x9E3779B1) for tensor in (square, *peak)),
    ]


def launch_adamw(device, rows, steps, maximize=False, skip=0.0, places=(), **settings):
    columns = [tuple(place.tensor for place in column) for column in zip(*rows, strict=True)]
    counters = tuple(step.tensor for step in steps)
    settings = (SETTINGS | settings).values()
    device.adamw(*[*columns, ()][:5], counters, tuple(places), *settings, maximize, skip)


def check_step(device, rows, maximize=False, offsets=(0,) * 5, places=(), **settings):
    placed = [list(map(Placed, row, offsets)) for row in rows]
    steps = [Placed(torch.tensor(float(i % 7))) for i in range(len(rows))]
    launch_adamw(device, placed, steps, maximize, places=places, **settings)
    for i, (row, arrays, step) in enumerate(zip(rows, placed, steps, strict=True)):
        assert step.read() == i % 7 + 1
        place = places[i] if places else (i, 0, 0, 0)
        wanted = stepped(row, i % 7 + 1, place, maximize, **SETTINGS)
        for column, (array, want) in enumerate(zip(arrays, wanted, strict=True)):
            got = as_real(array.read())
            assert_within(got, want, want, f"{device.name}: array {column} of {row[0].shape}")
            assert column == 1 or torch.equal(got.signbit(), want.signbit() & ~want.isnan())


def dtypes_of(kind, amsgrad):
    return [*kind, kind[2], kind[2]][: 5 if amsgrad else 4]


def row_of(count, kind, amsgrad):
    kind = kind if isinstance(kind, tuple) else (kind,) * 3
    row = [any_magnitude((count,), dtype, largest=6) for dtype in dtypes_of(kind, amsgrad)]
    for square in row[3:]:
        as_real(square).abs_()
    return row


@on_every_device
def test_adamw_writes_only_its_elements_at_any_size_and_alignment(device):
    for kind, (amsgrad, maximize) in itertools.product(KINDS + COMPLEX_KINDS, [(0, 1), (1, 0)]):
        check_step(device, [row_of(count, kind, amsgrad) for count in COUNTS], maximize)
    for kind, odd in itertools.product(KINDS, range(5)):
        offsets = [int(column == odd) for column in range(5)]
        check_step(device, [row_of(41, kind, True)], offsets=offsets)


@on_every_device
def test_adamw_follows_the_formula_on_any_bits(device):
    for kind, amsgrad in itertools.product(KINDS, (False, True)):
        special = torch.tensor([0.0, -0.0, 1.0, math.inf, -math.inf, math.nan])
        dtypes = dtypes_of(kind, amsgrad)
        columns = zip(torch.cartesian_prod(*[special] * len(dtypes)).T, dtypes, strict=True)
        check_step(device, [[torch.cat([c.to(d), any_bits((3000,), d)]) for c, d in columns]])


@on_every_device
def test_the_noise_follows_the_index_in_the_whole_parameter(device):
    # Rows that are shorter than a vector, cut one, fill a tile, or span several.
    widths = [1, 3, 8, 20, 264, 8192, 8200, 20_000, 2**40]
    places = [(7 * width % 1000, 2**33 - 5000, width, 3 * width % 99_991) for width in widths]
    for kind in (BF16,) * 3, (FP16, FP32, FP32):
        check_step(device, [row_of(25_000, kind, False) for _ in places], places=places)
    rows, steps = [list(map(Placed, row_of(8, BF16, False)))], [Placed(torch.tensor(0.0))]
    with pytest.raises(ValueError, match="cannot be 0 wide"):
        launch_adamw(device, rows, steps, places=[(0, 0, 0, 1)])


@on_every_device
def test_noise_makes_no_infinity_where_a_cast_would_not(device):
    for dtype in BF16, FP16:
        info = torch.finfo(dtype)
        last_place = info.max / (2 / info.eps - 1)
        for places, want in (0.49, info.max), (0.51, math.inf):
            signs = torch.tensor([1.0, -1.0], dtype=dtype).repeat(50)
            zeros = torch.zeros(100, dtype=BF16)
            row = list(map(Placed, [signs * info.max, -signs, zeros, zeros]))
            step = Placed(torch.tensor(0.0))
            launch_adamw(device, [row], [step], lr=places * last_place, decay=0.0)
            assert torch.equal(row[0].read(), signs * want)


@on_every_device
def test_one_call_steps_more_parameters_than_a_launch_holds(device):
    kinds = itertools.cycle(KINDS)
    counts = [0] * 63 + [i % 5 * 9 for i in range(70)]
    check_step(device, [row_of(count, next(kinds), False) for count in counts])
    check_step(device, [row_of(count, FP32, False) for count in counts])
    check_step(device, [row_of(count, BF16, False) for count in counts])


@on_every_device
def test_adamw_reads_its_settings_and_the_order_to_skip_from_the_device(device):
    def on_device(value):
        return Placed(torch.tensor(value, dtype=FP64)).tensor

    settings = {key: on_device(SETTINGS[key]) for key in ("lr", "beta1", "beta2")}
    row = row_of(100, FP32, True)
    check_step(device, [row], skip=on_device(0.0), **settings)
    for skip in 1.0, on_device(2.0), on_device(math.nan):
        placed, step = list(map(Placed, row)), Placed(torch.tensor(3.0))
        launch_adamw(device, [placed], [step], skip=skip)
        assert step.read() == 3
        assert all(map(torch.equal, map(Placed.read, placed), row))


@on_every_device
def test_late_steps_give_the_bits_of_the_reference(device):
    betas = {"beta1": 0.9, "beta2": 0.99999}
    for dtype, number in itertools.product([FP32, FP64], [10, 1000, 123_456]):
        row = row_of(50, dtype, False)
        placed = list(map(Placed, row))
        launch_adamw(device, [placed], [Placed(torch.tensor(number - 1.0))], **betas)
        want = stepped(row, number, (0, 0, 0, 0), False, **SETTINGS | betas)[0]
        torch.testing.assert_close(
            placed[0].read(), want, atol=0, rtol=1e-9 if dtype == FP64 else 0
        )
        columns = [(tensor,) for tensor in row]
        settings = (SETTINGS | betas).values()
        step = torch.tensor(number - 1.0)
        _C.Device("reference").adamw(*columns, (), (step,), (), *settings, False, 0.0)
        assert torch.equal(as_bytes(placed[0].read()), as_bytes(row[0]))


@on_every_device
def test_a_table_with_a_tensor_that_does_not_fit_changes_nothing(device):
    good = row_of(8, FP32, False)
    for column, bad, message in [
        (1, torch.zeros(8, dtype=FP64), "gradient is float64, but must be float32"),
        (2, torch.zeros(7), "exp_avg has shape"),
        (0, torch.zeros(8, dtype=torch.int32), "cannot cast int32"),
    ]:
        rows = [list(map(Placed, good)), list(map(Placed, good))]
        rows[1][column] = Placed(bad)
        steps = [Placed(torch.tensor(0.0)) for _ in rows]
        with pytest.raises(ValueError, match=message):
            launch_adamw(device, rows, steps)
        assert steps[0].read() == 0 and torch.equal(rows[0][0].read(), good[0])
    with pytest.raises(ValueError, match="exp_avg is float16, but must be bfloat16"):
        launch_adamw(device, [list(map(Placed, row_of(8, FP16, False)))], steps[:1])
    with pytest.raises(ValueError, match="one tensor of each kind"):
        launch_adamw(device, rows, steps[:1])


def test_sums_of_squares_are_exact_to_fp64_and_alike_in_every_variant():
    torch.manual_seed(0)
    cases = itertools.product(REALS + COMPLEX, COUNTS, (0, 1))
    tensors = [
        any_magnitude((count + 1,), dtype, 10)[skip:][:count] for dtype, count, skip in cases
    ]
    tensors += [torch.full((40,), value) for value in (3e38, 1e-45, math.inf, -math.nan)]
    want = [math.fsum(as_real(t).double().square().flatten().tolist()) for t in tensors]
    results = [_C.Device(variant).squares(tuple(tensors)) for variant in _C.cpu_variants()]
    assert results[0] == pytest.approx(want, rel=1e-14, abs=0, nan_ok=True)
    assert all(repr(result) == repr(results[0]) for result in results)
