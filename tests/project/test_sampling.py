"""conftest.py's choice of cases, on which CI's time and `make gpu-check` rest."""

import collections
import subprocess
import sys
from pathlib import Path

import pytest

FILES = ["tests/training/test_norms.py", "tests/training/test_divide_factor.py"]

pytestmark = pytest.mark.slow


def run_pytest(*options):
    command = [sys.executable, "-m", "pytest", "--quiet", *options, *FILES]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def collect(*options):
    lines = run_pytest("--collect-only", *options).stdout.splitlines()
    return [line for line in lines if "::" in line]


def functions(cases):
    return [case.partition("[")[0] for case in cases]


def test_a_sample_has_every_test_and_a_seed_shuffles_it():
    everything = collect("--backend=double-nccl")
    names = list(dict.fromkeys(functions(everything)))
    sampled = collect("--backend=double-nccl", "--cases=2", "--seconds=600", "--seed=1")
    counts = collections.Counter(functions(everything))
    assert max(counts.values()) > 2
    assert collections.Counter(functions(sampled)) == {n: min(c, 2) for n, c in counts.items()}
    first_turn = functions(sampled[: len(names)])
    assert sorted(first_turn) == sorted(names) and first_turn != names


def test_a_run_in_which_nothing_had_time_has_not_passed():
    done = run_pytest("--seconds=0.001")
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "deselected" in done.stdout and "passed" not in done.stdout
