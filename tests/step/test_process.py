"""What a model takes from its process: the heap, and file descriptors."""

import contextlib
import ctypes
import gc
import itertools
import os
import platform
import re
import resource
import warnings
from pathlib import Path

import pytest
import torch
from parts import nested
from ranks import on_ranks
from torch import nn
from torch.utils.data import DataLoader

from fsdpc import fully_shard

MB = 1 << 20
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's heap")
on_the_cpu = pytest.mark.backends("shm", "c10d")


def resident():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def left_by_scratch_memory(*_):
    """How much of 256 MB stays in the heap once it is freed. Its blocks are too small to be mapped.

    They may fill holes, which stay resident in any process, so this looks at the heap's end.
    """
    sbrk = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_ssize_t)(("sbrk", ctypes.CDLL(None)))
    blocks = [None] * 4096
    before = sbrk(0)
    for i in range(len(blocks)):
        blocks[i] = b"x" * (MB // 16)
    blocks.clear()
    return sbrk(0) - before


def layers():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    for module in (*model, model):
        fully_shard(module)
    return model


def step(model):
    model(torch.ones(1024)).sum().backward()
    model.zero_grad()


@needs_glibc
@on_ranks(1)
def test_freed_gradients_keep_their_pages_for_the_next_step(rank, world):
    model, faults = layers(), []
    for _ in range(12):  # the heap takes a few to settle
        step(model)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    assert min(b - a for a, b in itertools.pairwise(faults)) < 48  # the gradients' huge pages


@needs_glibc
@on_the_cpu
@on_ranks(2)
def test_other_memory_is_given_back_beside_a_model_in_its_workers_and_after_it(rank, world):
    twins = nested(rank, world)
    twins.train(steps=2)
    assert left_by_scratch_memory() < 32 * MB
    loader = DataLoader(
        [0], num_workers=1, collate_fn=left_by_scratch_memory, multiprocessing_context="fork"
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of forking with threads, and of too few cores
        assert next(iter(loader)) < 32 * MB
    del twins
    gc.collect()
    assert left_by_scratch_memory() < 32 * MB


@needs_glibc
@pytest.mark.parametrize("end", ["drop", "fork", "setting"])
@on_ranks(1)
def test_the_heap_that_a_step_has_used_is_kept_only_for_its_model(rank, world, end):
    def size_in_child():
        read, write = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            if (child := os.fork()) == 0:
                os.write(write, str(resident()).encode())
                os._exit(0)
        os.waitpid(child, 0)
        return int(os.read(read, 64))

    if end == "setting":
        os.environ["MALLOC_TRIM_THRESHOLD_"] = "131072"
    model = fully_shard(nn.Linear(1024, 1))
    for _ in range(8):
        step(model)
    before = resident()
    scratch = [b"x" * (MB // 16) for _ in range(4096)]  # stands for activations
    step(model)
    del scratch
    assert end == "setting" or resident() - before > 128 * MB
    if end == "drop":
        del model
        gc.collect()
    assert (size_in_child() if end == "fork" else resident()) - before < 32 * MB


@contextlib.contextmanager
def only_free_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1 + count, limits[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)


@pytest.mark.backends("shm", "c10d", "hosts", "double-nccl", "double-hosts")
@pytest.mark.parametrize("short", [0, 2])
@on_ranks(3, timeout=60, pg_timeout=600)
def test_every_rank_is_told_which_one_lacks_file_descriptors(rank, world, short):
    """It gets one more each time, until that is enough."""
    twins = nested(rank, world)
    for free in range(32):
        try:
            with only_free_descriptors(free) if rank == short else contextlib.nullcontext():
                twins.model.unshard()
            break
        except RuntimeError as error:
            assert f"rank {short} has too many open files" in str(error)
    assert 0 < free < 31
    twins.model.reshard()
    twins.train()
