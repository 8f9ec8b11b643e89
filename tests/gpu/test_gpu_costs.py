"""What a Llama block's step costs a GPU and its host, as the doubles count it."""

import collections
import time
from typing import NamedTuple

import backends
import pytest
import torch
import torch.distributed as dist
from oracle import BF16, FP32
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdpc import MixedPrecisionPolicy, fully_shard
from fsdpc._compat import groups

pytestmark = pytest.mark.backends("double-nccl")

COMPUTE = 0  # the default stream


class Block(nn.Module):
    """The parameters of a Llama block. What it computes with them does not matter here."""

    def __init__(self, width, hidden):
        super().__init__()
        shapes = {
            **dict.fromkeys(["attention_norm", "mlp_norm"], (width,)),
            **dict.fromkeys(["q", "o"], (width, width)),
            **dict.fromkeys(["k", "v"], (width // 4, width)),
            **dict.fromkeys(["gate", "up"], (hidden, width)),
            "down": (width, hidden),
        }
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, x):
        return x + sum(weight.flatten()[:4] for weight in self.parameters())


class Costs(NamedTuple):
    """Of one steady step. The first two are bytes through the device's memory per parameter."""

    on_compute: float
    beside_compute: float
    launches: collections.Counter  # by stream and name
    journal: list

    def count(self, kind):
        return sum(entry.kind == kind for entry in self.journal)


def costs(mesh=None, accumulate=False, factor=None, width=512, hidden=2048):
    block = Block(width, hidden)
    count = sum(p.numel() for p in block.parameters())
    policy = MixedPrecisionPolicy(BF16, FP32)
    fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    block.set_gradient_divide_factor(factor)
    for _ in range(2):
        if not accumulate:
            block.zero_grad()
        with backends.gpu.journal() as journal:
            block(torch.ones(4)).sum().backward()
    moved = collections.Counter()
    for entry in journal:
        moved[entry.stream == COMPUTE] += entry.size * (entry.kind == "traffic")
    launches = collections.Counter(
        (entry.stream, entry.what) for entry in journal if entry.kind in ("kernel", "collective")
    )
    return Costs(moved[True] / count, moved[False] / count, launches, journal)


@on_ranks(2, 8)
def test_the_compute_stream_only_copies_the_gradients_in(rank, world):
    found = costs()
    assert found.on_compute == 6
    assert found.launches == {
        (COMPUTE, "sum"): 1,
        (1, "pack"): 4,  # twice the shards' cast, and twice the small parameters' way into place
        (1, "all-gather"): 2,
        (1, "reduce-scatter"): 1,
    }
    direct = {2: 14, 8: 12}[world] / 14.5  # of the weights, in units of the square ones
    assert found.beside_compute == pytest.approx(12 / world + 8 * (1 - direct), abs=0.01)


@on_ranks(2, 8)
def test_adding_to_a_kept_gradient_is_one_more_launch_on_a_shard(rank, world):
    found = costs(accumulate=True)
    assert found.on_compute == 6 + 12 / world
    assert (found.launches[COMPUTE, "sum"], found.launches[1, "sum"]) == (2, 0)


@on_ranks(2)
def test_a_delivery_runs_beside_compute(rank, world):
    found = costs(factor=3)
    assert found.on_compute == 6
    assert (found.launches[COMPUTE, "sum"], found.launches[1, "sum"]) == (1, 1)


@on_ranks(3)
def test_uneven_shards_are_gathered_straight_into_place_too(rank, world):
    found = costs()
    assert found.on_compute == 6
    assert found.beside_compute < (12 + 8) / world + 3  # of 8 for unpacking all


@pytest.mark.backends("double-packed")
@on_ranks(2)
def test_a_packed_gather_is_unpacked_on_the_compute_stream(rank, world):
    assert costs().on_compute == 14


@on_ranks(4)
def test_replicas_sum_in_place_on_a_stream_of_their_own(rank, world):
    backends.place_on_hosts(2)
    found = costs(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
    assert found.on_compute == 6
    assert {key: n for key, n in found.launches.items() if key[0] == 2} == {
        (2, "sum"): 1,
        (2, "all-reduce"): 1,
    }
    journal = found.journal
    after = journal[next(i for i, e in enumerate(journal) if e.what == "reduce-scatter") :]
    assert not [entry for entry in after if entry.kind == "allocate" and entry.size > 4096]


@on_ranks(1)
def test_a_fake_group_takes_the_same_path(rank, world):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    found = costs()
    assert found.on_compute == 6
    assert found.launches == {(COMPUTE, "sum"): 1, (1, "pack"): 4, (1, "sum"): 3}


@on_ranks(2)
def test_the_host_waits_for_nothing_and_asks_for_little(rank, world):
    found = costs(width=8, hidden=8)
    assert found.count("host query") == 0
    # Each is asked for with the GIL held, once for a call into the engine.
    assert found.count("stream query") <= 7


def steps_of_many_units():
    """After a first step, a function that runs another. It has 26 collectives."""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(9)))
    for module in *model[1:], model:
        fully_shard(module)
    model(torch.ones(4)).sum().backward()
    return lambda: model(torch.ones(4)).sum().backward()


@on_ranks(2)
def test_events_are_used_again(rank, world):
    step = steps_of_many_units()
    with backends.gpu.journal() as journal:
        step()
    kinds = collections.Counter(entry.kind for entry in journal)
    assert kinds["collective"] == 26
    assert kinds["event"] <= 26  # of 78 uses: the watchdog may hold one for each launch


@on_ranks(2)
def test_only_the_root_asks_for_the_timeout(rank, world):
    step, asked, ask = steps_of_many_units(), [], groups.timeout_of
    groups.timeout_of = lambda *args: asked.append(args) or ask(*args)
    step()
    assert 0 < len(asked) < 26  # also when a wait for another rank is long


@on_ranks(2)
def test_a_group_that_the_root_does_not_use_is_asked_now_and_then(rank, world):
    other, asked, ask = dist.new_group(), [], groups.timeout_of
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    fully_shard(model[1], mesh=DeviceMesh.from_group(other, "cpu"))
    fully_shard(model)(torch.ones(8)).sum().backward()
    groups.timeout_of = lambda group, device: asked.append(group) or ask(group, device)
    time.sleep(1.1)
    model(torch.ones(8)).sum().backward()
    assert other in asked


@on_ranks(2)
def test_gathered_parameters_start_on_multiples_of_256_bytes(rank, world):
    model = fully_shard(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7)))
    model.unshard()
    assert [p.data_ptr() % 256 for p in model.parameters()] == [0] * 4
