"""What goes wrong on GPUs ends in a clear error, never in a hang or a wrong result."""

import contextlib
import datetime
import gc
import os
import re
import time
import warnings

import backends
import pytest
import torch
from oracle import Twins, batch_loss
from ranks import on_ranks, run_ranks
from torch import nn

from fsdpc import _C

pytestmark = pytest.mark.backends("double-nccl")

MISSING = "/nonexistent/library.so"


def layers(rank, world):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))

    return Twins(build, rank, world).shard("1", "2", "")


# ---- Set-up


def spoil_nccl(how):
    if how == "missing":
        backends.gpu.nccl = MISSING
    elif how == "old":
        backends.gpu.set(nccl_version=20708)


@pytest.mark.parametrize("how", [None, "missing", "old"])
@on_ranks(3)
def test_all_ranks_choose_nccl_unless_one_cannot(rank, world, how):
    del os.environ["FSDPC_TRANSPORT"]
    backends.gpu.backends.lends = False
    if rank == 1:
        spoil_nccl(how)
    layers(rank, world).train(steps=2)
    assert backends.gpu.communicators == (0 if how else 1)


@pytest.mark.parametrize(("how", "reason"), [("missing", MISSING), ("old", "too old")])
@on_ranks(2)
def test_asking_for_nccl_names_the_rank_that_cannot(rank, world, how, reason):
    if rank == 1:
        spoil_nccl(how)
    with pytest.raises(RuntimeError, match=f"FSDPC_TRANSPORT=nccl.*rank 1.*{reason}"):
        layers(rank, world).backward()


@on_ranks(2)
def test_a_communicator_that_cannot_be_made_names_the_way_out(rank, world):
    backends.gpu.backends.lends = False
    backends.gpu.set(failing="ncclCommInitRank")
    with pytest.raises(RuntimeError, match=r"FSDPC_TRANSPORT=c10d.*unhandled system error"):
        layers(rank, world).backward()


@on_ranks(2)
def test_an_old_driver_gets_its_kernels_from_nvrtc(rank, world):
    gpu = backends.gpu
    gpu.set(driver_version=11080 if rank else 13000)
    layers(rank, world).train(steps=1)
    by_nvcc = _C.cuda_architectures() and not rank
    assert gpu.device.name == f"sm_90 by {'nvcc' if by_nvcc else 'NVRTC'}"


@on_ranks(2)
def test_kernels_that_cannot_load_name_the_remedy_before_any_collective(rank, world):
    gpu = backends.gpu
    gpu.set(driver_version=11080)
    gpu.nvrtc = MISSING
    if rank == 0:  # alone, so a collective would never end
        with pytest.raises(OSError, match="pip install nvidia-cuda-nvrtc-cu12"):
            layers(rank, world).backward()


@on_ranks(1)
def test_a_missing_driver_or_card_is_named(rank, world):
    gpu = backends.gpu
    library, gpu.driver = gpu.driver, MISSING
    with pytest.raises(OSError, match=f"NVIDIA's driver.*{MISSING}"):
        layers(rank, world)
    gpu.driver = library
    gpu.set(failing="cuInit")
    with pytest.raises(OSError, match=r"GPU 0.*no CUDA-capable device"):
        layers(rank, world)


@pytest.mark.parametrize("wrong", ["pack", "sum", "all-gather", "reduce-scatter", "all-reduce"])
@on_ranks(2, timeout=20)
def test_the_self_check_stops_every_rank_if_one_gets_a_wrong_result(rank, world, wrong):
    twins = layers(rank, world)
    twins.model[0].register_forward_hook(lambda *_: pytest.fail("the model ran"))
    if rank == 1:
        backends.gpu.set(wrong=wrong)
    with pytest.raises(RuntimeError, match="self-check got a wrong result"):
        twins.backward()


@pytest.mark.parametrize("wrong", ["pack", "sum"])
@on_ranks(1)
def test_the_self_check_also_runs_on_one_rank(rank, world, wrong):
    twins = layers(rank, world)
    backends.gpu.set(wrong=wrong)
    with pytest.raises(RuntimeError, match="self-check got a wrong result"):
        twins.backward()


# ---- In training


@pytest.mark.parametrize(
    ("fate", "cause"), [("broken", "remote process exited"), ("hung", "timed out after 2 s")]
)
@pytest.mark.parametrize(
    ("collective", "place"),
    [("all-gather", "Sequential: gather for forward"), ("reduce-scatter", "2: gradient reduction")],
    ids=["gather", "reduction"],
)
def test_a_collective_that_never_ends_ends_the_job(fate, cause, collective, place, capfd):
    def train(rank, world):
        twins = layers(rank, world)
        twins.train(steps=1)
        torch.distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=2))
        backends.gpu.set(**{fate: collective})
        with contextlib.suppress(RuntimeError):  # the other rank may be the first to end
            batch_loss(twins.model, rank, 1).backward()
        time.sleep(20)  # as in a `loss.item()` that never returns
        return "survived"

    assert run_ranks(train, 2, may_die=(0, 1)) == [None, None]
    errors = capfd.readouterr().err
    for rank in range(2):
        assert re.search(f"fsdpc: rank {rank}: {place}: .*{cause}", errors), errors


def test_a_fault_of_the_device_ends_the_job(capfd):
    def train(rank, world):
        twins = layers(rank, world)
        twins.train(steps=1)
        torch.distributed.barrier()
        backends.gpu.set(hung="all-gather", failing="" if rank else "cuEventQuery")
        with contextlib.suppress(RuntimeError):
            batch_loss(twins.model, rank, 1).backward()
        time.sleep(0 if rank else 20)
        return "survived"

    assert run_ranks(train, 2, may_die=(0,)) == [None, "survived"]
    assert re.search("fsdpc: rank 0: .*illegal memory access", capfd.readouterr().err)


@on_ranks(2)
def test_a_refused_launch_names_the_unit_and_no_launch_follows_it(rank, world):
    gpu, twins = backends.gpu, layers(rank, world)
    twins.train(steps=1)
    gpu.set(refused="reduce-scatter")
    with pytest.raises(RuntimeError, match=r"2: gradient reduction.*unhandled system error"):
        twins.backward()
    gpu.set(refused="")
    with gpu.journal() as journal, pytest.raises(RuntimeError, match="earlier"):
        twins.backward()
    assert "collective" not in {entry.kind for entry in journal}


@on_ranks(2)
def test_a_graph_capture_is_refused_and_training_goes_on_without_it(rank, world):
    gpu, twins = backends.gpu, layers(rank, world)
    twins.train(steps=1)
    gpu.set(capturing=1)
    with pytest.raises(NotImplementedError, match="CUDA graph"):
        batch_loss(twins.model, rank, 99)
    gpu.set(capturing="")
    twins.train(steps=1)


@pytest.mark.parametrize("owner", ["engine", "torch"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks(2)
def test_training_goes_on_after_every_rank_ran_out_of_memory(rank, world, owner, phase):
    gpu, twins = backends.gpu, layers(rank, world)
    twins.train(steps=1)
    layer = twins.model[0] if phase == "forward" else twins.model[2]
    register = {
        "forward": layer.register_forward_hook,
        "backward": layer.register_full_backward_pre_hook,
    }
    with (
        register[phase](lambda *_: gpu.set(out_of_memory=owner)),
        pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"),
    ):
        batch_loss(twins.model, rank, 99).backward()
    gpu.set(out_of_memory="")
    twins.model.zero_grad()
    twins.train(steps=2)


# ---- Forks


@on_ranks(2)
def test_a_forked_child_touches_nothing(rank, world):
    twins = layers(rank, world)
    twins.train(steps=1)
    handle = twins.model[1].unshard(async_op=True)
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
    if (child := os.fork()) == 0:  # the doubles end it with status 86 at its first call
        try:
            with pytest.raises(RuntimeError, match="fork"):
                batch_loss(twins.model, rank, 99)
            del twins, handle
            gc.collect()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    handle.wait()
    twins.train(steps=1)
