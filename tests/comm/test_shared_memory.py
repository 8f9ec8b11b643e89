"""The shared-memory transport on real processes: its window, its headers and its waits."""

import gc
import os
import resource
import signal
import stat
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import assert_shard_of
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fsdpc import fully_shard
from fsdpc._comm.comm import comm_of


def step(model):
    model(torch.ones(2, 4)).sum().backward()


def trained():
    model = fully_shard(nn.Linear(4, 4))
    step(model)
    return model


def fork():
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # the rank has Gloo's threads
    return os.fork()


def windows():
    return [fd for fd in Path("/proc/self/fd").iterdir() if "memfd:fsdpc" in str(fd.resolve())]


@on_ranks(2)
def test_a_unit_of_any_size_streams_through_one_small_private_window(rank, world):
    named_before = set(os.listdir("/dev/shm"))
    trained()
    model = fully_shard(nn.Linear(4, 5_000_000, bias=False))  # 80 MB
    model(torch.full((1, 4), rank + 1.0)).sum().backward()
    assert torch.all(model.weight.grad.to_local() == 1.5)

    (window,) = windows()
    assert window.stat().st_size < 8 << 20
    assert stat.S_IMODE(window.stat().st_mode) == 0o600
    # With no name in any directory and no socket left, nothing can outlast the ranks.
    assert window.stat().st_nlink == 0
    assert not [name for name in set(os.listdir("/dev/shm")) - named_before if "fsdpc" in name]
    descriptors = {fd.resolve().name for fd in Path("/proc/self/fd").iterdir()}
    for line in Path("/proc/net/unix").read_text().splitlines():
        assert "@fsdpc" not in line or f"socket:[{line.split()[6]}]" not in descriptors


@on_ranks(2)
def test_sharding_does_not_communicate(rank, world):
    if rank == 0:
        fully_shard(nn.Linear(4, 4))
    assert windows() == []


@on_ranks(1, 3)
def test_all_reduce_sums_in_rank_order(rank, world):
    ranks = comm_of(trained().weight.device_mesh.get_group(), torch.device("cpu"))
    terms = torch.randn(world, 300_000, generator=torch.Generator().manual_seed(0))
    mine = terms[rank].clone()
    ranks.core.all_reduce(mine)
    assert torch.equal(mine, sum(terms[1:], start=terms[0]))


@on_ranks(4)
def test_groups_of_one_job_have_separate_windows_and_name_ranks_as_the_job_does(rank, world):
    mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("job", "shard"))["shard"]
    model = fully_shard(nn.Linear(1, 2, bias=False), mesh=mesh)
    model(torch.tensor([float(rank)])).sum().backward()
    assert model.weight.grad.to_local().item() == rank % 2 + 1
    model.set_gradient_divide_factor(rank + 1)
    with pytest.raises(RuntimeError, match=f"on rank {rank % 2} but .* on rank {rank % 2 + 2}"):
        model(torch.ones(1)).sum().backward()


def test_a_killed_rank_is_named_though_its_child_lives():
    def body(rank, world):
        model = trained()
        if rank == 1:
            if fork() == 0:  # like a data loader's worker, it inherits descriptors
                time.sleep(2.5)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.group.WORLD.set_timeout(timedelta(seconds=2))
        with pytest.raises(RuntimeError, match="Linear: gather for forward: rank 1 has died"):
            step(model)

    run_ranks(body, 3, may_die={1})


@pytest.mark.backends("shm", "c10d", "double-nccl")
@on_ranks(2)
def test_a_wait_lets_other_threads_run_and_sees_ctrl_c(rank, world):
    model = trained()
    before = model.weight.to_local().clone()
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            step(model)
        assert torch.equal(model.state_dict()["weight"].to_local(), before)


@pytest.mark.backends("shm", "c10d")
@on_ranks(2)
def test_a_forked_child_cannot_disturb_the_ranks(rank, world):
    model = trained()
    child = fork()
    if child == 0:
        try:
            model(torch.ones(4))
        except RuntimeError as error:
            os._exit("forked child" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    step(model)
    assert model.bias.grad.full_tensor().tolist() == [4.0] * 4


@on_ranks(2)
def test_all_ranks_learn_why_one_cannot_share_memory(rank, world):
    os.environ["FSDPC_TRANSPORT"] = "shm"  # or they would go on without it
    model = fully_shard(nn.Linear(4, 4))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(RuntimeError, match="shm cannot be used: rank 1 cannot open a Unix socket"):
        try:
            if rank == 1:
                resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            step(model)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert windows() == []
    step(model)
    assert len(windows()) == 1


@pytest.mark.parametrize(
    ("cores", "threads", "overlaps"),
    [((4, 4), 1, True), ((4, 4), 2, False), ((4, 2), 1, False), ((2, 2), 1, False)],
)
@on_ranks(2)
def test_gathers_overlap_if_every_rank_has_a_core_to_spare(rank, world, cores, threads, overlaps):
    del os.environ["FSDPC_SHM_OVERLAP"]
    os.sched_getaffinity = lambda _: range(cores[rank])
    torch.set_num_threads(threads)
    model = trained()
    assert comm_of(dist.group.WORLD, model.weight.device).core.overlaps == overlaps

    class Clamping(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            self[1].bias.data.to_local().add_(1)  # which no version counter sees
            return self[1](x)

    model = Clamping(nn.Linear(1, 1024), nn.Linear(1024, 1024))
    nn.init.zeros_(model[1].weight), nn.init.zeros_(model[1].bias)
    for module in (*model, model):
        fully_shard(module)
    for number in (1, 2, 3):
        output = model(torch.ones(1))
        assert output.eq(number).all()
        output.sum().backward()
    assert_shard_of(model[1].bias.grad, torch.full((1024,), 3.0))


@pytest.mark.backends("shm-overlap")
@on_ranks(2)
def test_a_gather_goes_on_while_its_rank_does_something_else(rank, world):
    whole = torch.arange(2.0**22).view(2048, -1)
    model = nn.Embedding.from_pretrained(whole.clone())
    fully_shard(model)
    handle = model.unshard(async_op=True)
    if rank == 0:
        dist.barrier()  # which rank 1 reaches only once it has this rank's rows
    handle.wait()
    if rank == 1:
        dist.barrier()
    assert torch.equal(model.weight, whole)
    model.reshard()
    model.unshard(async_op=True)
    del model  # with its gather open
    gc.collect()
    step(trained())
