"""Whose NCCL communicator the collectives run on, and how its work ends."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import backends
import pytest
import torch
import torch.distributed as dist
from oracle import Twins, batch_loss
from ranks import on_ranks
from torch import nn

import fsdpc
from fsdpc._compat import nccl

pytestmark = pytest.mark.backends("double-nccl")
either_owner = pytest.mark.parametrize("lends", [True, False], ids=["torchs", "own"])


def layers(rank, world):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))

    return Twins(build, rank, world).shard("1", "2", "")


def transports(twins):
    return {unit.transport for unit in fsdpc.summary(twins.model).units}


# ---- Whose


@on_ranks(2)
def test_collectives_share_torchs_communicator_and_its_order(rank, world):
    gpu, twins = backends.gpu, layers(rank, world)
    sums = []

    def as_sync_batch_norm(*_):
        sums.append(torch.ones(4))
        gpu.backends.all_reduce(sums[-1], dist.group.WORLD)

    twins.model[1].register_forward_hook(as_sync_batch_norm)  # while the next unit is prefetched
    twins.train(steps=2)
    assert [each.tolist() for each in sums] == [[world] * 4] * 2
    assert gpu.communicators == 1


@pytest.mark.parametrize("asked", ["", "nccl"])
@on_ranks(2)
def test_a_second_communicator_is_made_only_on_request(rank, world, asked):
    gpu = backends.gpu
    os.environ["FSDPC_TRANSPORT"] = asked
    gpu.backends.same_library = rank == 0
    twins = layers(rank, world)
    twins.train(steps=1)
    assert (transports(twins), gpu.communicators) == (({"nccl"}, 2) if asked else ({"c10d"}, 1))
    dist.new_group()  # which accounts for the second


@on_ranks(2)
def test_a_group_without_nccl_gets_a_communicator(rank, world):
    del os.environ["FSDPC_TRANSPORT"]
    backends.gpu.backends.lends = False
    twins = layers(rank, world)
    twins.train(steps=1)
    assert (transports(twins), backends.gpu.communicators) == ({"nccl"}, 1)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a torch with NCCL")
@pytest.mark.backends("shm")
def test_a_cuda_torch_lends_its_communicator_and_its_library():
    assert callable(dist.ProcessGroupNCCL._comm_ptr)
    assert nccl.is_torchs_library("libnccl.so.2")
    assert not nccl.is_torchs_library("libc.so.6")


@either_owner
@on_ranks(2)
def test_a_communicator_may_be_non_blocking(rank, world, lends):
    os.environ["NCCL_COMM_BLOCKING"] = "0"
    backends.gpu.backends.lends = lends
    layers(rank, world).train(steps=2)
    dist.destroy_process_group()
    assert backends.gpu.communicators == 0


# ---- The end


@either_owner
@on_ranks(2)
def test_destroying_the_group_waits_for_its_work_and_frees_its_communicator(rank, world, lends):
    gpu = backends.gpu
    gpu.backends.lends = lends
    twins = layers(rank, world)
    twins.train(steps=1)
    handle = twins.model[1].unshard(async_op=True)
    dist.destroy_process_group()
    assert gpu.communicators == 0
    handle.wait()
    assert torch.equal(twins.model[1].weight, twins.oracle.model[1].weight)
    with pytest.raises(RuntimeError, match="process group has been destroyed"):
        batch_loss(twins.model, rank, 99)


@on_ranks(2)
def test_nothing_touches_a_communicator_that_torch_has_aborted(rank, world):
    twins = layers(rank, world)
    twins.train(steps=1)
    backends.gpu.set(hung="all-gather")
    handle = twins.model[1].unshard(async_op=True)
    aborting = threading.Thread(target=dist.group.WORLD.abort)
    aborting.start()
    aborting.join()
    assert backends.gpu.communicators == 0
    time.sleep(0.5)  # in which the watchdog finds the gather unfinished
    handle.wait()


LEAVING = """
import atexit, sys
import backends, torch, torch.distributed as dist
import fsdpc
from fsdpc._comm import nccl

rank, folder, hung = int(sys.argv[1]), sys.argv[2], sys.argv[3]
nccl.EXIT_SECONDS = 1 if hung else 60
with backends.BACKENDS["double-nccl"].rank(rank, 2, folder) as name:
    atexit.register(lambda: print("queued", backends.gpu.library.double_count_queued()))
    dist.init_process_group(name, f"file://{folder}/store", rank=rank, world_size=2)
    model = fsdpc.fully_shard(torch.nn.Linear(8, 8))
    model(torch.ones(8)).sum().backward()
    backends.gpu.set(hung=hung, patience=3)
    handle = model.unshard(async_op=True)
    dist.barrier()
if rank:
    raise SystemExit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("hung", ["", "all-gather"], ids=["queued", "hung"])
def test_exit_waits_for_queued_work_but_not_for_ever(backend, tmp_path, hung):
    backend.prepare()
    tests = Path(__file__).parents[1]
    path = os.pathsep.join(map(str, [tests / "support", tests, tests.parent]))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(2):
            command = [sys.executable, "-c", LEAVING, str(rank), tmp_path, hung]
            ranks.append(
                cleanup.enter_context(subprocess.Popen(command, env=environment, **options))
            )
            cleanup.callback(ranks[-1].kill)
        outputs = [process.communicate(timeout=120)[0] for process in ranks]
    assert [process.returncode for process in ranks] == [0, 7], outputs
    for output in outputs:
        assert ("queued 0" in output) == (not hung), output
        assert ("gather for unshard() has not ended after 1 s" in output) == bool(hung), output
