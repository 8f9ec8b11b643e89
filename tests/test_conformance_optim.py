"""Every device's optimizer kernels against the formula, written out in torch's own arithmetic."""

import itertools
import math

import numpy as np
import pytest
import torch
from oracle import FP32, FP64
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


def stepped(row, step, maximize, lr, beta1, beta2, eps, decay):
    """The parameter and its moments after step number `step`, with each operation rounded."""
    dtype = row[0].dtype.to_real()
    working = FP64 if dtype == FP64 else FP32
    param, grad, mean, square, *peak = (as_real(tensor).to(working) for tensor in row)
    mean = mean * beta1 + (-grad if maximize else grad) * (1 - beta1)
    square = square * beta2 + grad * (1 - beta2) * grad
    peak = [torch.maximum(square, old) for old in peak]
    # Torch's own root may be off by one in the last place.
    with np.errstate(invalid="ignore"):
        root = torch.from_numpy(np.sqrt([square, *peak][-1].numpy()))
    denominator = root * (1 / math.sqrt(1 - beta2**step)) + eps
    param = param * (1 - lr * decay) - mean * (lr / (1 - beta1**step)) / denominator
    return [tensor.to(dtype) for tensor in (param, grad, mean, square, *peak)]


def launch_adamw(device, rows, steps, maximize=False, skip=0.0, **settings):
    columns = [tuple(place.tensor for place in column) for column in zip(*rows, strict=True)]
    counters = tuple(step.tensor for step in steps)
    device.adamw(*[*columns, ()][:5], counters, *(SETTINGS | settings).values(), maximize, skip)


def check_step(device, rows, maximize=False, offsets=(0,) * 5, **settings):
    placed = [list(map(Placed, row, offsets)) for row in rows]
    steps = [Placed(torch.tensor(float(i % 7))) for i in range(len(rows))]
    launch_adamw(device, placed, steps, maximize, **settings)
    for i, (row, places, step) in enumerate(zip(rows, placed, steps, strict=True)):
        assert step.read() == i % 7 + 1
        wanted = stepped(row, i % 7 + 1, maximize, **SETTINGS)
        for column, (place, want) in enumerate(zip(places, wanted, strict=True)):
            got = as_real(place.read())
            assert_within(got, want, want, f"{device.name}: array {column} of {row[0].shape}")
            assert column == 1 or not got[got.isnan()].signbit().any()


def row_of(count, dtype, amsgrad):
    row = [any_magnitude((count,), dtype, largest=6) for _ in range(5 if amsgrad else 4)]
    for square in row[3:]:
        as_real(square).abs_()
    return row


@on_every_device
def test_adamw_writes_only_its_elements_at_any_size_and_alignment(device):
    for dtype, (amsgrad, maximize) in itertools.product(REALS + COMPLEX, [(0, 1), (1, 0)]):
        check_step(device, [row_of(count, dtype, amsgrad) for count in COUNTS], maximize)
    for dtype, odd in itertools.product(REALS, range(5)):
        offsets = [int(column == odd) for column in range(5)]
        check_step(device, [row_of(41, dtype, True)], offsets=offsets)


@on_every_device
def test_adamw_follows_the_formula_on_any_bits(device):
    for dtype, arrays in itertools.product(REALS, (4, 5)):
        special = torch.tensor([0.0, -0.0, 1.0, math.inf, -math.inf, math.nan], dtype=dtype)
        columns = torch.cartesian_prod(*[special] * arrays).unbind(1)
        check_step(device, [[torch.cat([c, any_bits((3000,), dtype)]) for c in columns]])


@on_every_device
def test_one_call_steps_more_parameters_than_a_launch_holds(device):
    dtypes = itertools.cycle(REALS)
    counts = [0] * 63 + [i % 5 * 9 for i in range(70)]
    check_step(device, [row_of(count, next(dtypes), False) for count in counts])
    check_step(device, [row_of(count, FP32, False) for count in counts])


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
        want = stepped(row, number, False, **SETTINGS | betas)[0]
        torch.testing.assert_close(
            placed[0].read(), want, atol=0, rtol=1e-9 if dtype == FP64 else 0
        )
        columns = [(tensor,) for tensor in row]
        settings = (SETTINGS | betas).values()
        step = torch.tensor(number - 1.0)
        _C.Device("reference").adamw(*columns, (), (step,), *settings, False, 0.0)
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
