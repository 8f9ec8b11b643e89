"""Build the tests in tests/c with the core, but without Python, and run them under sanitizers."""

import os
import platform
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOPICS = [
    "plan",
    "kernels",
    "numbers",
    "step",
    "uneven",
    "order",
    "faults",
    "schedule",
    "staged",
    "memory",
    "fuzz",
]
ALLOCATORS = ["malloc", "calloc", "realloc", "strdup", "posix_memalign", "open_memstream"]


def compile_tests(compiler, path):
    folders = ["csrc/core", "csrc/cpu", "csrc/transport", "tests/c"]
    sources = [source for folder in folders for source in (ROOT / folder).glob("*.c")]
    sources = [source for source in sources if not source.name.startswith("nccl")]
    command = shlex.split(f"{compiler} -std=c11 -D_GNU_SOURCE -ffp-contract=off -pthread")
    wraps = [f"-Wl,--wrap={name}" for name in ALLOCATORS]
    subprocess.run([*command, f"-I{ROOT}/csrc", *sources, *wraps, "-o", path, "-lm"], check=True)


def check_topic(program, topic):
    run = subprocess.run([*program, topic], capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout, run.stderr) == (0, f"{topic} passed\n", ""), run.stderr


@pytest.fixture(
    scope="module", params=["address,undefined", pytest.param("thread", marks=pytest.mark.slow)]
)
def program(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "tests"
    flags = f"-O1 -g -fsanitize={request.param} -fno-sanitize-recover=all"
    compile_tests(f"{os.environ.get('CC', 'cc')} {flags}", path)

    # Older sanitizers cannot place their shadow memory under newer kernels' address randomisation.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode != 0:
        fixed_addresses = []
    return [*fixed_addresses, path]


@pytest.mark.parametrize("topic", TOPICS)
def test_core_with_ranks_as_threads(program, topic):
    check_topic(program, topic)
