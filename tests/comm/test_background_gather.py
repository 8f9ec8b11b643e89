"""A gather over shared memory that is open while its rank lets go of what it uses."""

import gc
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn

from fsdpc import CPUOffloadPolicy, fully_shard

pytestmark = pytest.mark.backends("shm-overlap")


def large(**options):
    """Its shards are too large for the heap, so a read after they are freed crashes."""
    model = nn.Embedding.from_pretrained(torch.ones(2**10, 20 * 2**10))
    return fully_shard(model, **options)


@on_ranks(2)
def test_offloaded_shards_outlive_a_cancelled_gather(rank, world):
    model = large(offload_policy=CPUOffloadPolicy(pin_memory=False))
    for _ in range(2):
        model.unshard(async_op=True)
        model.reshard()
    model.unshard()
    assert model.weight.eq(1).all()


@on_ranks(2)
def test_a_model_may_be_collected_while_another_waits_for_its_gather(rank, world):
    pids = [None] * world
    dist.all_gather_object(pids, os.getpid())
    models, other = [large()], fully_shard(nn.Linear(2, 2))
    models[0].unshard(async_op=True)
    if rank == 0:
        os.kill(pids[1], signal.SIGSTOP)

        def collect(*_):
            models.clear()
            gc.collect()
            os.kill(pids[1], signal.SIGCONT)

        signal.signal(signal.SIGALRM, collect)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    other.unshard()
    time.sleep(0.2)  # for the alarm, if the gather had ended before rank 1 stopped
    assert other.weight.shape == (2, 2)


@on_ranks(2)
def test_a_write_to_a_parameter_overtakes_its_open_gather(rank, world):
    model = large()
    handle = model.unshard(async_op=True)
    with torch.no_grad():
        model.weight.add_(1)
    handle.wait()
    assert model.weight.eq(2).all()


@on_ranks(2, may_die=(1,))
def test_a_peer_that_is_killed_during_it_is_named(rank, world):
    model = large()
    handle = model.unshard(async_op=True)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 1 has died"):
        handle.wait()
        model.reshard()  # it may just have ended in time
        model.unshard()
