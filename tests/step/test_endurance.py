"""Long runs, many models, many units and ranks, and a machine that is short of something."""

import copy
import ctypes
import gc
import os
import resource
import sys
import warnings
from pathlib import Path

import pytest
import torch
from oracle import BF16, FP32, Descent, assert_shard_of, batch, batch_loss
from parts import Box, Part, around, chain, nested, shows_shards
from ranks import on_ranks, run_ranks
from torch import nn
from torch.utils.data import DataLoader

from fsdpc import MixedPrecisionPolicy, fully_shard
from fsdpc._comm.comm import comm_of

MIXED = MixedPrecisionPolicy(BF16, FP32)
MB = 1 << 20
clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


class Mallinfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


def usage():
    """Unlike the resident size, the allocators' own counts show a leak of a few bytes a step."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("needs glibc 2.33")
    mallinfo.restype = Mallinfo
    gc.collect(), gc.collect(), clear_caches()
    heap = mallinfo()
    return {
        "heap bytes": heap.uordblks + heap.hblkhd,
        "Python blocks": sys.getallocatedblocks(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "windows": Path("/proc/self/maps").read_text().count("memfd:"),
    }


@pytest.fixture(autouse=True)
def without_flight_recorder(monkeypatch):
    """Torch remembers its last 2000 messages, which looks like a leak until there are so many."""
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")


def assert_no_growth(action, times, heap_bytes, blocks):
    """The allowances are for each repeat. No allocation is smaller than 32 bytes of heap."""
    for _ in range(times // 4):
        action()
    before = usage()
    for _ in range(times):
        action()
    growth = {name: value - before[name] for name, value in usage().items()}
    assert growth.pop("heap bytes") <= heap_bytes * times + 32768  # malloc's own caches
    assert growth.pop("Python blocks") <= blocks * times + 50
    assert max(growth.values()) <= 0, growth


def small_model(inner=chain, outer=around):
    model = Part(outer)
    model.inner = fully_shard(Part(inner), mp_policy=MIXED)
    return fully_shard(model, mp_policy=MIXED)


def train_step(model, optimizer, x):
    for sync in False, True:
        model.set_requires_gradient_sync(sync)
        model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        model(x)


@pytest.mark.backends("shm", "c10d")
@pytest.mark.parametrize("steps", [100, pytest.param(3000, marks=pytest.mark.slow)])
@on_ranks(2, timeout=600)
def test_nothing_grows_over_many_steps(rank, world, steps):
    model, x = small_model(), batch(rank, 0)
    optimizer = Descent(model.parameters())
    assert_no_growth(lambda: train_step(model, optimizer, x), steps, heap_bytes=8, blocks=0.25)


@pytest.mark.backends("shm", "c10d")
@pytest.mark.parametrize("models", [40, pytest.param(600, marks=pytest.mark.slow)])
@on_ranks(2, timeout=600)
def test_nothing_grows_over_many_models(rank, world, models):
    def use_and_drop():
        model = small_model(lambda p, x: Box(chain(p, x)), lambda p, x: p.b(p.inner(p.a(x)).value))
        train_step(model, Descent(model.parameters()), batch(rank, 0))
        model.kept = copy.deepcopy(model)(batch(rank, 0))  # a graph that never gets its backward
        gc.collect()

    assert_no_growth(use_and_drop, models, heap_bytes=24, blocks=0.25)


def count_lines(action):
    """The lines of fsdpc that it runs: a measure of work that does not depend on the machine."""
    count, folder = 0, os.path.dirname(sys.modules["fsdpc"].__file__)

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(folder) else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


def work_of_a_life(units, layers):
    model = nn.Sequential(
        *(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))) for _ in range(units))
    )
    for first, second in zip(model[::2], model[1::2], strict=True):
        second[0].bias = first[0].bias
    x = torch.ones(2)

    def step():
        model(x).sum().backward()

    def step_while_gathered():
        model.set_reshard_after_backward(False)
        optimizer = Descent(model.parameters())
        step()
        optimizer.step()

    phases = {
        "sharding": lambda: [fully_shard(module) for module in (*model, model)],
        "the first step": step,
        "a later step": step,
        "evaluation": torch.no_grad()(lambda: model(x)),
        "many optimizers": lambda: [Descent([p]).step() for p in model.parameters()],
        "a step while gathered": step_while_gathered,
        "zero_grad": lambda: model.zero_grad(),
        "saving and loading": lambda: model.load_state_dict(model.state_dict(), assign=True),
        "the step after that": step,
        "copying": lambda: copy.deepcopy(model),
    }
    return {name: count_lines(action) for name, action in phases.items()}


@on_ranks(1)
def test_ten_times_the_units_or_parameters_is_ten_times_the_work(rank, world):
    work_of_a_life(2, 1)  # imports and caches
    for small, large in ((10, 1), (100, 1)), ((2, 5), (2, 50)):
        less, more = work_of_a_life(*small), work_of_a_life(*large)
        for name in less:
            assert more[name] <= 12 * less[name], name


@pytest.mark.backends("shm", "c10d")
@on_ranks(2)
def test_forked_loader_workers_come_and_go_during_training(rank, world):
    warnings.filterwarnings("ignore", ".*(fork|worker processes)")
    twins = nested(rank, world)
    loader = DataLoader(range(2), num_workers=1, multiprocessing_context="fork")
    for _ in range(2):  # the first worker is older than the transport, the second inherits it
        for _ in loader:
            twins.train(steps=1)
    twins.train(steps=1)


def test_two_jobs_on_one_host_do_not_meet(tmp_path):
    def job(rank, world, number):
        for stage in "connecting", "training":  # both jobs do each at the same time
            (tmp_path / f"{stage}-{number}-{rank}").touch()
            while len(list(tmp_path.glob(f"{stage}-*"))) < 2 * world:
                os.sched_yield()
            nested(rank, world).train(lambda m, r, i: batch_loss(m, r, i + 100 * number), steps=2)

    def launch(rank, world):
        torch.distributed.destroy_process_group()
        store = torch.distributed.FileStore(str(tmp_path / f"store{rank // 2}"), 2)
        torch.distributed.init_process_group("gloo", store=store, rank=rank % 2, world_size=2)
        job(rank % 2, 2, rank // 2)

    run_ranks(launch, 4)


@pytest.mark.backends("shm", "c10d")
@pytest.mark.parametrize("world", [4, pytest.param(16, marks=pytest.mark.slow)])
def test_many_ranks_make_progress_on_one_core(world):
    core = min(os.sched_getaffinity(0))

    def body(rank, world):
        os.sched_setaffinity(0, {core})
        nested(rank, world, mp_policy=MIXED).train(steps=2)
        model = fully_shard(nn.Linear(1, 17, bias=False))
        for _ in range(30):
            model(torch.tensor([2.0 * rank])).sum().backward()
        assert_shard_of(model.weight.grad, torch.full((17, 1), 30.0 * (world - 1)))

    run_ranks(body, world, timeout=300)


def transport_of(model):
    mesh = next(model.parameters()).device_mesh
    return comm_of(mesh.get_group(), torch.device("cpu")).core.transport


@on_ranks(2)
def test_without_shared_memory_training_goes_on_over_the_process_group(rank, world):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MB // 16, limits[1]))  # far less than a window
    twins = nested(rank, world, mp_policy=MIXED)
    twins.train(steps=2)
    assert transport_of(twins.model) == "c10d"


def with_room_for(nbytes, action):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + nbytes, limits[1]))
    try:
        return action()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


class Table(nn.Module):
    def __init__(self, rows, columns, dtype=FP32):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns, dtype=dtype))

    def forward(self, rows):
        return nn.functional.embedding(rows, self.weight)


@on_ranks(2)
def test_running_out_of_host_memory_raises_and_leaves_the_shards(rank, world):
    def assert_fails(action, room=8 * MB):
        with pytest.raises((MemoryError, RuntimeError), match=r"allocate|out of host memory"):
            with_room_for(room, action)

    def step():
        model(torch.tensor([0, 1])).sum().backward()

    nested(rank, world).train(steps=1)
    model = Table(2, 17 * MB)  # too large for malloc to serve from what it has reserved
    plain = nn.init.constant_(model.weight, 3)
    assert_fails(lambda: fully_shard(model))
    assert model.weight is plain and type(model) is Table
    del plain
    fully_shard(model)
    assert_fails(step)
    assert_fails(model.unshard)
    assert_fails(lambda: copy.deepcopy(model))
    loss = model(torch.tensor([0, 1])).sum()
    assert_fails(loss.backward)
    assert shows_shards(model) and model.weight.to_local().aminmax() == (3, 3)
    model.zero_grad()
    step()
    assert model.weight.grad.to_local().aminmax() == (1, 1)


@on_ranks(2)
def test_what_is_beyond_the_limits_is_refused_at_once(rank, world):
    for shape, error, message in [
        ([1] * 17, NotImplementedError, "weight: it has 17 dimensions, and the limit is 16"),
        ([2**28, 2**29], ValueError, "weight: its size .* is out of range"),
        ([2**28, 2**28], ValueError, "weight: it makes the unit too large to address"),
    ]:
        model = nn.Linear(1, 1, device="meta")
        plain = model.weight = nn.Parameter(torch.empty(shape, device="meta"))
        with pytest.raises(error, match=message):
            fully_shard(model)
        assert model.weight is plain


@pytest.mark.slow
def test_a_unit_may_have_more_than_2_to_the_31_elements():
    """One byte an element, frozen, with a trainable layer placed beyond it: about 7 GB in all."""
    free = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10
    if free < 12 << 30:
        pytest.skip("needs 12 GB of free memory")
    rows, columns = 2**15 + 2, 2**16

    class Huge(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.empty(rows, columns, dtype=torch.uint8), False)
            self.scale = nn.Parameter(torch.empty(rows))

        def forward(self):
            return self.table.amin(1) * self.scale, self.table.amax(1)

    def body(rank, world):
        with torch.device("meta"):
            model = Huge()
        fully_shard(model).to_empty(device="cpu")
        want = (torch.arange(rows) % 251).to(torch.uint8)
        with torch.no_grad():
            model.table.to_local().copy_(want.chunk(world)[rank][:, None])
            model.scale.to_local().fill_(2)
        least, greatest = model()
        assert torch.equal(least, 2.0 * want) and torch.equal(greatest, want)
        least.sum().backward()
        assert_shard_of(model.scale.grad, want.float())

    run_ranks(body, 2, timeout=600)
