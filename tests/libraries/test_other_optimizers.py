"""The other projects' optimizers that docs/optimizer.md lists, each beside a plain model."""

import os
import warnings

import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
import torchao.optim
import transformers.optimization
from oracle import FP32_ROUNDING, Twins, assert_same, batch, score
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fsdpc

WIDTH = 128  # torchao quantises the state of 4096 elements or more, in blocks of 256


def build():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 5))


def loss(model, rank, index):
    return score(model(batch(rank, index, (WIDTH, WIDTH))))


def compare(rank, world, make, tolerance=FP32_ROUNDING):
    """Both get the same gradients, and start each step from the same weights."""
    warnings.simplefilter("ignore")
    twins = Twins(build, rank, world).shard("0", "")
    optimizers = [make(list(model.parameters())) for model in (twins.model, twins.oracle.model)]
    start = twins.oracle.model[0].weight.detach().clone()
    for _ in range(3):
        twins.backward(loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for name, p in twins.oracle.model.named_parameters():
            got = twins.shards[name].detach().full_tensor()
            assert_same(got, p.detach(), name, tolerance)
            p.data.copy_(got)
    assert (twins.oracle.model[0].weight - start).abs().max() > 1e-4
    return twins, optimizers


def schedule_free(params):
    optimizer = schedulefree.AdamWScheduleFree(params, weight_decay=0.1, warmup_steps=2)
    optimizer.train()
    return optimizer


def adafactor(params):
    return transformers.optimization.Adafactor(params, lr=0.01, relative_step=False)


@on_ranks(3)
def test_schedule_free_trains_and_evaluates_with_its_average(rank, world):
    twins, optimizers = compare(rank, world, schedule_free)
    trained = loss(twins.model, rank, 0)  # which leaves the root gathered
    for optimizer in optimizers:
        optimizer.eval()
    with torch.no_grad():
        averaged = loss(twins.model, rank, 0)
        assert_same(averaged, loss(twins.oracle.model, rank, 0), "loss", FP32_ROUNDING)
    assert abs(averaged - trained) > 1e-4 * trained


@on_ranks(3)
def test_the_adafactor_of_transformers(rank, world):
    compare(rank, world, adafactor)


@on_ranks(2, timeout=600)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torchaos_8_bit_adamw(rank, world, compiled, tmp_path):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / str(rank))  # as the manual advises
    torch.compiler.set_stance("default" if compiled else "force_eager")
    twins, optimizers = compare(rank, world, torchao.optim.AdamW8bit)
    moment = optimizers[0].state[twins.model[0].weight]["exp_avg"].to_local()
    assert type(moment).__name__ == "OptimState8bit"


def test_dions_muon():
    dion = pytest.importorskip("dion")

    def muon(params):
        groups = [
            {"params": [p for p in params if p.ndim == 2]},
            {"params": [p for p in params if p.ndim != 2], "algorithm": "adamw"},
        ]
        return dion.Muon(groups, distributed_mesh=getattr(params[0], "device_mesh", None))

    def run(rank, world):
        torch.compiler.set_stance("force_eager")
        compare(rank, world, muon)

    run_ranks(run, 2)


@on_ranks(2)
@pytest.mark.parametrize(
    "make", [schedule_free, adafactor, torchao.optim.AdamW8bit], ids=lambda make: make.__name__
)
def test_a_job_resumes_with_the_same_bits(rank, world, make, tmp_path):
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")

    def job(seed):
        torch.manual_seed(seed)
        model = fsdpc.fully_shard(build())
        return model, make(list(model.parameters()))

    def train(model, optimizer, steps):
        for step in steps:
            model[2].requires_grad_(step >= 2)
            loss(model, rank, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [param.to_local() for param in model.parameters()]

    def state(*pair):
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(*pair), strict=True)
        )

    want = train(*job(0), range(4))
    for stop in 0, 1, 3:
        train(*(saver := job(0)), range(stop))
        dcp.save(state(*saver), checkpoint_id=tmp_path / str(stop))
        dcp.load(saved := state(*(resumed := job(1))), checkpoint_id=tmp_path / str(stop))
        set_state_dict(*resumed, **saved)
        assert_same(train(*resumed, range(stop, 4)), want, f"resumed at {stop}")
