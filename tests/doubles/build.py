"""Compile the doubles into one library, which is kept until a source or torch changes."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TORCH = Path(torch.__file__).parent
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-ffp-contract=off", "-Wall", "-Wextra"]
# Every access in a kernel becomes a call to launch.cpp, as does every misaligned one.
KERNEL_FLAGS = [
    "-O2",
    "-fno-strict-aliasing",
    "-fsanitize=kernel-address,alignment",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
]


@functools.cache
def library():
    """The library's path. It stands for libcuda, libnvrtc and libnccl at once."""
    if not shutil.which("g++"):
        pytest.skip("the doubles of CUDA and NCCL need g++")
    folder = ROOT / "build" / "doubles"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = list(pool.map(functools.partial(_compile, folder), sorted(HERE.glob("*.cpp"))))
        link = [
            "-shared",
            *objects,
            f"-L{TORCH}/lib",
            f"-Wl,-rpath,{TORCH}/lib",
            "-lc10",
            "-ltorch_cpu",
        ]
        return _make(folder / "doubles.so", [*link, "-pthread", "-Wl,--no-undefined"], [])


def _compile(folder, source):
    kernels = source.name == "kernels.cpp"
    inputs = [source, HERE / "machine.h", ROOT / "cuda/table.h"]
    arguments = [*FLAGS, f"-I{ROOT}", "-isystem", f"{TORCH}/include", "-c", str(source)]
    if kernels:
        inputs.append(ROOT / "cuda/kernels.cu")
        arguments += KERNEL_FLAGS
    return _make(folder / f"{source.stem}.o", arguments, inputs)


def _make(target, arguments, inputs):
    """Run the compiler, unless it has run on the same arguments and inputs. Gives the output."""
    recipe = repr([torch.__version__, arguments, [path.read_bytes() for path in inputs]])
    target = target.with_stem(f"{target.stem}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}")
    if not target.exists():
        partial = target.with_suffix(".partial")
        done = subprocess.run(["g++", *arguments, "-o", partial], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        partial.rename(target)
    return str(target)
