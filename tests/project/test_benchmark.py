"""The benchmark runs, computes its figures as defined, and reports nothing from a broken run."""

import json
import math
import os
import signal
import subprocess
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

import pytest
import torch
from ranks import on_ranks

from benchmarks import uneven
from benchmarks.contenders import CONTENDERS
from benchmarks.plot import plot
from benchmarks.ranks import BenchmarkError, Job, Ranks, Turn
from benchmarks.report import Record, summarize
from fsdpc._check.model import Shape

TINY = Shape("tiny", width=64, layers=1, tokens=8)


@pytest.mark.slow
def test_one_command_measures_every_contender(tmp_path):
    args = ["--shapes", "64x2x32", "--dtype", "bf16", "--rounds", "2", "--steps", "2"]
    args += ["--contenders", *CONTENDERS]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.step", *args, "--json", tmp_path / "run.json"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr

    (shape,) = json.loads((tmp_path / "run.json").read_text())["shapes"]
    assert list(shape["contenders"]) == list(CONTENDERS)
    reference = torch.tensor(shape["contenders"]["fsdp2"]["losses"])
    assert reference.shape == (3 + 4, 2)
    for name, figures in shape["contenders"].items():
        assert f"| 64x2x32 | {name} " in result.stdout
        assert len(figures["seconds"]) == 4
        assert figures["peak_bytes"] is None or figures["peak_bytes"] > 2**20
        compared = slice(1 if name == "baseline" else None)  # the baseline does not learn
        losses = torch.tensor(figures["losses"])
        torch.testing.assert_close(losses[compared], reference[compared], rtol=2e-3, atol=0)
    assert "Losses of fsdpc and fsdp2 agree" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "rows"),
    [("kernels --largest 65536", 3), ("collectives --largest 65536", 3), ("host --units 2", 3)],
)
def test_the_benchmarks_of_parts_print_their_tables(command, rows):
    result = subprocess.run(
        [sys.executable, "-m", *f"benchmarks.{command}".split()],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    table = [line.split("|")[2:-1] for line in result.stdout.splitlines() if line.startswith("|")]
    assert len(table) == 2 + rows
    assert all(math.isfinite(float(cell)) for row in table[2:] for cell in row)


@pytest.mark.slow
def test_skipping_the_tower_trains_as_dummy_images_do():
    args = ["--images", "10", "50", "--width", "32", "--layers", "1", "--rounds", "1"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.uneven", *args, "--dtype", "fp32"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    for percent in 10, 50:
        for name in uneven.CONTENDERS:
            assert f"| {percent}% with images | {name} " in result.stdout
    assert "Losses of fsdpc and fsdp2 agree" in result.stdout


@on_ranks(1)  # a backward in this process would keep later ranks from forking
def test_a_dummy_image_gives_zero_gradients_where_skipping_gives_none(rank, world):
    batch = uneven.draw_batch(False, "cpu")
    skipping, feeding = (uneven.Objective(TINY, dummy) for dummy in (False, True))
    for model in skipping, feeding:
        model(*batch).backward()
    assert all(param.grad is None for param in skipping.tower.parameters())
    assert not any(param.grad.any() for param in feeding.tower.parameters())


def test_uneven_figures_count_the_rare_slow_step_and_need_equal_losses():
    args = Namespace(dtype="fp32", ranks=1, width=64, layers=1, rounds=3)
    turn = [1.0] * 9 + [11.0]
    records = {
        "fsdpc": Record(turn + [50.0] * 10 + turn, [[7.0]]),
        "fsdp2": Record([8.0] * 30, [[7.0]]),
    }
    assert "|fsdpc|2000.0|0.25|" in uneven.markdown({TINY: records}, args).replace(" ", "")

    records["fsdpc"].losses = [[7.01]]
    with pytest.raises(BenchmarkError, match="tiny: at step 1 on rank 0 the loss is"):
        uneven.markdown({TINY: records}, args)


def test_the_plot_names_every_contender(tmp_path):
    pytest.importorskip("matplotlib")
    records = {name: Record([1.0, 2.0], [[1.0]], 2**20) for name in ("baseline", "fsdpc", "fsdp2")}
    plot({"shapes": [summarize(TINY, records, "fp32")]}, tmp_path / "plot.svg")
    assert all(name in (tmp_path / "plot.svg").read_text() for name in (*records, "tiny"))


def test_a_step_takes_as_long_as_its_slowest_rank():
    record = Record()
    record.add([Turn([9.0], [8.0], 10), Turn([9.0], [7.0], 20)], timed=False)
    record.add([Turn([1.0, 4.0], [6.0, 4.0], 40), Turn([2.0, 3.0], [5.0, 3.0], 30)], timed=True)
    assert record == Record([2.0, 4.0], [[8.0, 7.0], [6.0, 5.0], [4.0, 3.0]], 40)


def test_overhead_is_a_share_of_fsdp2s():
    records = {
        "baseline": Record([2.0, 2.0, 50.0]),
        "fsdpc": Record([3.0, 0.1, 4.0]),
        "fsdp2": Record([12.0, 11.0, 13.0]),
    }
    figures = summarize(TINY, records, "fp32")["contenders"]["fsdpc"]
    assert (figures["over_baseline"], figures["overhead_share"]) == (1.5, 0.1)

    del records["fsdp2"]
    alone = summarize(TINY, records, "fp32")
    assert alone["contenders"]["fsdpc"]["overhead_share"] is None
    assert alone["largest_loss_gap"] is None


@pytest.mark.parametrize("wrong", [7.01, float("nan"), float("inf")])
def test_a_wrong_loss_is_an_error_not_a_figure(wrong):
    records = {
        "fsdpc": Record([1.0], [[8.0, 8.0], [7.0, wrong]]),
        "fsdp2": Record([2.0], [[8.0, 8.0], [7.0, 7.0]]),
    }
    with pytest.raises(BenchmarkError, match="tiny: at step 2 on rank 1 the loss is"):
        summarize(TINY, records, "fp32")


@pytest.mark.parametrize(
    ("fate", "message"),
    [(signal.SIGKILL, "rank 0 was killed by signal 9"), (signal.SIGSTOP, "no answer in 0.5 s")],
    ids=["dead", "stuck"],
)
def test_a_broken_rank_is_an_error_not_a_hang(fate, message):
    with closing(Ranks(Job("ddp", TINY, torch.float32, ranks=2), timeout=120)) as ranks:
        ranks.run(1)
        os.kill(ranks.processes[0].pid, fate)
        if fate == signal.SIGSTOP:
            ranks.timeout = 0.5
        with pytest.raises(BenchmarkError, match=f"ddp on tiny: {message}"):
            ranks.run(1)
    assert not any(process.is_alive() for process in ranks.processes)
