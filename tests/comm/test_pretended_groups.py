"""Torch's fake and threaded process groups, whose ranks are not processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from oracle import BF16, FP32, Twins, assert_same, batch, batch_loss
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fsdpc import MixedPrecisionPolicy, fully_shard


def layers():
    return nn.Sequential(nn.Linear(8, 11), nn.Linear(11, 8), nn.Linear(8, 3))


@on_ranks(1)
def test_a_fake_group_stands_in_for_many_ranks(rank, world):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for pretended_rank, shape in (0, (4,)), (3, (4,)), (5, (2, 4)), (1, (128,)):
        dist.destroy_process_group()
        size = torch.Size(shape).numel()
        dist.init_process_group("fake", store=FakeStore(), rank=pretended_rank, world_size=size)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
        model = nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 256), nn.Linear(256, 11))
        for module in model[1], model[2], model:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, FP32))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for index in range(3):
            optimizer.zero_grad()
            batch_loss(model, rank, index).backward()
            optimizer.step()
        assert model[1].weight.to_local().shape == (256 // shape[-1], 128)
        for name, p in model.named_parameters():
            assert p.grad.to_local().shape == p.to_local().shape, name
            assert p.grad.to_local().isfinite().all(), name


def on_threads(function, world):
    from torch.testing._internal.distributed import multi_threaded_pg

    dist.destroy_process_group()
    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store = dist.HashStore()

    def main(rank):
        try:
            dist.init_process_group("threaded", store=store, rank=rank, world_size=world)
            return function(rank, world)
        except BaseException as error:
            multi_threaded_pg.ProcessLocalGroup.exception_handle(error)  # frees the others
            raise

    with ThreadPoolExecutor(world) as pool:
        errors = [future.exception() for future in [pool.submit(main, r) for r in range(world)]]
    for error in sorted(filter(None, errors), key=lambda error: isinstance(error, SystemExit)):
        raise error


@on_ranks(1)
def test_ranks_may_be_threads(rank, world):
    seeding = threading.Lock()  # the threads share torch's generator

    def train(rank, world):
        with seeding:
            twins = Twins(layers, rank, world)
        twins.shard("1", "2", "", mp_policy=MixedPrecisionPolicy(BF16, FP32))
        twins.train()
        twins.train(steps=2, microbatches=2)
        want = twins.oracle.replica(rank)(batch(rank, 0)).detach()
        with torch.no_grad():
            assert_same(twins.model(batch(rank, 0)), want)

    on_threads(train, 3)
