"""torch.distributed.checkpoint: resuming, resharding, exporting, and moving to and from FSDP2.

Run as a script, with tests/support on the path, this writes the fixture again by FSDP2.
"""

import copy
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from language import LanguageModel, next_token_loss, shard
from oracle import FP32_ROUNDING, assert_same, assert_shard_of
from ranks import on_ranks, run_ranks
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard as fsdp2
from torch.distributed.tensor import Shard

import fsdpc

FIXTURE = Path(__file__).parent / "fixtures" / "fsdp2_checkpoint.zip"
BF16 = fsdpc.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


class Job:
    """With a `seed` it starts from random weights, and without one from empty memory."""

    def __init__(self, fully_shard=fsdpc.fully_shard, seed=None, **options):
        torch.manual_seed(seed or 0)
        with torch.device("meta" if seed is None else "cpu"):
            self.model = LanguageModel()
        if fully_shard is not None:
            shard(self.model, fully_shard, **options)
        if seed is None:
            self.model.to_empty(device="cpu")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def train(self, indices, ranks=None):
        """`ranks` are those whose batches a plain model averages."""
        ranks = ranks or [dist.get_rank()]
        for index in indices:
            (sum(next_token_loss(self.model, r, index) for r in ranks) / len(ranks)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self, **options):
        states = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return dict(zip(("model", "optimizer"), states, strict=True))

    def set_state(self, state, **options):
        options = StateDictOptions(**options)
        set_model_state_dict(self.model, state["model"], options=options)
        set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"], options=options)
        assert self.model.head.weight is self.model.embedding.weight
        return self

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder)
        return self

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        return self.set_state(state)

    def wholes(self):
        return tensors_of(self.state(full_state_dict=True))


def tensors_of(state):
    moments = state["optimizer"]["state"]
    flat = {f"{name}/{key}": t for name in moments for key, t in moments[name].items()}
    return {name: tensor.clone() for name, tensor in (state["model"] | flat).items()}


def assert_all_close(got, want):
    """Adam divides by the gradient's size, which magnifies the roundings of a different sum."""
    assert got.keys() == want.keys()
    for name in want:
        assert_same(got[name], want[name], name, 10 * FP32_ROUNDING)


@pytest.mark.backends("shm", "double-nccl")
@on_ranks(3)
def test_a_resumed_job_gives_the_same_bits(rank, world, tmp_path):
    original = Job(seed=1, mp_policy=BF16).train(range(2)).save(tmp_path).train(range(2, 4))
    want = original.wholes()
    assert_same(Job(mp_policy=BF16).load(tmp_path).train(range(2, 4)).wholes(), want, "fresh")
    original.model.unshard()
    assert_same(original.load(tmp_path).train(range(2, 4)).wholes(), want, "rolled back")


@on_ranks(2)
def test_an_asynchronous_save_keeps_the_state_of_its_moment(rank, world, tmp_path):
    job = Job(seed=1).train(range(2))
    want = job.wholes()
    saving = dcp.async_save(job.state(), checkpoint_id=tmp_path, process_group=dist.new_group())
    job.train(range(2, 5))
    saving.result()
    assert_same(Job().load(tmp_path).wholes(), want)


@pytest.mark.slow
def test_a_job_resumes_on_another_world_size_mesh_or_placement(tmp_path):
    def save(rank, world):
        return Job(seed=1).train(range(2)).save(tmp_path).wholes()

    def resume(rank, world):
        plain = Job(None, seed=2).load(tmp_path).train([2], range(world))
        for options in [
            {},
            {"mesh": init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))},
            {"shard_placement_fn": lambda p: Shard(p.ndim - 1)},
        ]:
            job = Job(**options).load(tmp_path)
            assert_same(job.wholes(), saved)
            assert_all_close(job.train([2]).wholes(), plain.wholes())

    saved = run_ranks(save, 3)[0]
    run_ranks(resume, 4)


@on_ranks(2)
def test_checkpoints_move_from_fsdp2_and_back(rank, world, tmp_path):
    theirs = Job(fsdp2, seed=1).train(range(2)).save(tmp_path / "theirs")
    ours = Job().load(tmp_path / "theirs")
    assert_same(ours.wholes(), theirs.wholes())
    ours.train(range(2, 4)).save(tmp_path / "ours")
    back = Job(fsdp2, seed=2).load(tmp_path / "ours")
    assert_same(back.wholes(), ours.wholes())
    assert_all_close(back.train([4]).wholes(), theirs.train(range(2, 5)).wholes())


@on_ranks(2)
def test_a_full_state_dict_goes_to_a_plain_model_and_comes_back_from_rank_0(rank, world):
    job = Job(seed=1, mp_policy=BF16).train(range(2))
    next_token_loss(job.model, rank, 0)  # leaves the root gathered, in bf16
    state = copy.deepcopy(job.state(full_state_dict=True, cpu_offload=True))
    options = StateDictOptions(full_state_dict=True)
    plain = LanguageModel()
    plain.load_state_dict(get_model_state_dict(job.model, options=options))
    assert bool(state["model"]) == (rank == 0)
    if rank == 0:
        assert_same(state["model"], plain.state_dict())
    for name, whole in plain.named_parameters():
        assert_shard_of(job.model.get_parameter(name), whole, name)

    resumed = Job(mp_policy=BF16).set_state(state, full_state_dict=True, broadcast_from_rank0=True)
    assert_same(resumed.train([2]).wholes(), job.train([2]).wholes())


@on_ranks(3)
def test_a_checkpoint_that_fsdp2_wrote_earlier_resumes(rank, world, tmp_path):
    folder, file = tmp_path / str(rank), tmp_path / f"{rank}.pt"
    shutil.unpack_archive(FIXTURE, folder)
    dcp_to_torch_save(folder, file)
    job = Job().load(folder)
    assert_same(job.wholes(), tensors_of(torch.load(file)))
    plain = Job(None, seed=2).load(folder)
    assert_all_close(job.train([2]).wholes(), plain.train([2], range(world)).wholes())


@pytest.mark.parametrize("extra", ["", "model.unused = nn.Parameter(torch.empty(4))"])
def test_the_documented_job_resumes_where_it_stopped(extra, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
    script = re.search(r"```python\n(.*?)dist.destroy", page, re.S)[1]
    script = script.replace("\nfully_shard(model[0])", f"\n    {extra}\nfully_shard(model[0])")

    def run(rank, world):
        results = []
        for folder, scripts in ("twice", [script] * 2), ("once", [script.replace("+ 5", "+ 10")]):
            (tmp_path / folder).mkdir(exist_ok=True)
            os.chdir(tmp_path / folder)
            for text in scripts:
                exec(text, names := {})
            assert names["step"] == 9
            results.append([p.to_local() for p in names["model"].parameters()])
        assert_same(*results)

    run_ranks(run, 2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # a checkpoint records its path
        run_ranks(lambda *_: Job(fsdp2, seed=1).train(range(2)).save("checkpoint") and None, 2)
        shutil.make_archive(str(FIXTURE.with_suffix("")), "zip", "checkpoint")
