"""`summary`, `report` and the profiler's labels."""

import dataclasses
import json
import time

import pytest
import torch
from oracle import BF16, FP32
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import fsdpc

POLICY = fsdpc.MixedPrecisionPolicy(BF16, FP32)


class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(16, 33), nn.Linear(33, 16, bias=False))
        self.unused = nn.Parameter(torch.ones(4))
        self.norm = nn.BatchNorm1d(16)
        self.block[0].bias.requires_grad_(False)
        for module in (self.block, self):
            fsdpc.fully_shard(module, mp_policy=POLICY, **options)

    def forward(self, x):
        return self.norm(self.block(x)).float().square().sum()


def step(model):
    model(torch.randn(4, 16)).backward()


@pytest.mark.backends("shm", "c10d", "double-nccl")
@on_ranks(2)
def test_a_meta_models_summary_is_what_it_then_holds(rank, world, backend):
    with torch.device("meta"):
        model = Net()
    expected = fsdpc.summary(model)
    root, block = expected.units
    # Each parameter starts at a multiple of 64 bytes, or on a GPU of 256.
    gathered = 1088 + 128 + 1088 if backend.device == "cpu" else 1280 + 256 + 1280
    assert dataclasses.asdict(block) == {
        "name": "block",
        "parameters": 2 * 16 * 33 + 33,
        "trainable": 2 * 16 * 33,
        "padding": 16 + 1,
        "master_dtypes": (FP32,),
        "compute_dtypes": (BF16,),
        "reduce_dtypes": (FP32,),
        "grad_dtypes": (FP32,),
        "transport": backend.transport,
        "shard_bytes": 4 * (17 * 16 + 17 + 8 * 33),
        "gradient_bytes": 4 * (17 * 16 + 8 * 33),
        "gathered_bytes": gathered,
    }
    assert root.compute_dtypes == (BF16, FP32)
    assert expected.unsharded_bytes == 2 * 16 * 4 + 8
    assert expected.expected_bytes > expected.shard_bytes + 3 * expected.gradient_bytes
    assert "| block | fp32   | bf16      | fp32 " in str(expected)

    model.to_empty(device="cpu").norm.reset_running_stats()
    step(model)
    assert fsdpc.summary(model) == expected
    if rank == 0:
        assert sum(p.to_local().nbytes for p in model.parameters()) == expected.shard_bytes


@pytest.mark.backends("shm", "c10d", "double-nccl")
@on_ranks(2)
def test_the_report_counts_bytes_and_names_the_dtypes_that_arrived(rank, world, backend):
    model = Net()
    step(model)
    fsdpc.report(model, reset=True)
    assert {(u.gathers, u.working_seconds) for u in fsdpc.report(model).units} == {(0, 0)}
    assert not any(fsdpc.report(model).units[0].gradient_dtypes.values())
    for _ in range(3):
        step(model)
    report = fsdpc.report(model)
    root, block = report.units
    rows = 17 if rank else 16  # of the first layer, on the other rank
    assert (root.gathers, root.reductions, block.gathers, block.reductions) == (3, 3, 6, 3)
    assert block.gathered_bytes == 6 * 2 * (rows * 17 + 8 * 33)
    width = 4 if backend.sums_in_collectives else 2
    assert block.reduced_bytes == 3 * width * (rows * 16 + 8 * 33)
    assert block.working_seconds > 0
    assert block.gradient_dtypes == {"block.0.weight": (BF16,), "block.1.weight": (BF16,)}
    assert root.gradient_dtypes == {"unused": (), "norm.weight": (FP32,), "norm.bias": (FP32,)}
    assert "unused: no gradient" in str(report)


@pytest.mark.backends("shm", "c10d")
@on_ranks(3)
def test_every_rank_can_name_the_slowest_by_itself(rank, world):
    model = Net()
    step(model)
    fsdpc.report(model, reset=True)
    for _ in range(2):
        time.sleep(0.5 * (rank == 1))
        step(model)
    report = fsdpc.report(model)
    assert report.slowest_rank == 1
    assert "Rank 1 is the slowest" in str(report)
    assert rank == 1 or sum(unit.waiting_seconds for unit in report.units) > 0.25


@on_ranks(4)
def test_the_replicas_share_is_counted(rank, world):
    model = Net(mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
    step(model)
    report = fsdpc.report(model)
    own = (16 if rank % 2 else 17) * 16 + 8 * 33
    assert report.units[1].reduced_bytes == 2 * (2 * 16 * 33 - own) + 4 * own
    assert set(report.waiting_by_rank) == {rank, rank ^ 1}


@pytest.mark.backends("shm", "c10d")
@on_ranks(2)
def test_a_profile_names_each_units_collectives(rank, world):
    model = Net()
    step(model)
    with torch.profiler.profile(acc_events=True) as profile:
        step(model)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert (counts["fsdpc::gather (block)"], counts["fsdpc::gather (Net)"]) == (2, 1)
    assert (counts["fsdpc::reduce (block)"], counts["fsdpc::reduce (Net)"]) == (1, 1)


@pytest.mark.parametrize("function", [fsdpc.summary, fsdpc.report])
def test_a_plain_model_is_refused(function):
    with pytest.raises(ValueError, match=f"nothing in Linear is sharded.*{function.__name__}"):
        function(nn.Linear(2, 2))


@on_ranks(1)
def test_a_sparse_buffer_counts_by_its_entries(rank, world):
    model = nn.Linear(2, 2)
    model.register_buffer("edges", torch.eye(100).to_sparse())
    summary = fsdpc.summary(fsdpc.fully_shard(model))
    assert summary.unsharded_bytes == 100 * (4 + 2 * 8)
    data = json.loads(json.dumps(dataclasses.asdict(summary), default=str))
    assert data["units"][0]["master_dtypes"] == ["torch.float32"]
