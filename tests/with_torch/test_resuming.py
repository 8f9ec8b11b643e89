"""Resuming when the optimizer has state for only some parameters, or for none yet."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracle import FP32_ROUNDING, assert_same, batch, score
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor

import fsdpc

LATE, END = 3, 5  # the step at which all parameters begin to train, and the number of steps
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
OPTIMIZERS = {
    "AdamW": ADAMW,
    "fsdpc": functools.partial(fsdpc.optim.AdamW, lr=0.01, weight_decay=0.1),
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "dampened": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "stateless": functools.partial(torch.optim.SGD, lr=0.1),
    "Adam": functools.partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, fused=True),
    "Adagrad": functools.partial(torch.optim.Adagrad, lr=0.1),
    "Adafactor": functools.partial(torch.optim.Adafactor, lr=0.1),
    "ASGD": functools.partial(torch.optim.ASGD, lr=0.1),
    "Rprop": torch.optim.Rprop,
    "NAdam": functools.partial(torch.optim.NAdam, lr=0.01),
    "RMSprop": functools.partial(torch.optim.RMSprop, lr=0.01, weight_decay=0.1),
}


class Model(nn.Module):
    """`late` is a unit that no rank runs at first, and `gain` lies unused in one that runs."""

    def __init__(self):
        super().__init__()
        self.body, self.late, self.thawed, self.paused = (nn.Linear(8, 8) for _ in range(4))
        self.gain, self.unused = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
        self.thawed.requires_grad_(False)

    def forward(self, x, step):
        x = self.paused(self.thawed(self.body(x)).tanh())
        return self.late(x) * self.gain if step >= LATE else x


class Job:
    def __init__(self, make=ADAMW, seed=0, sharded=True, **options):
        torch.manual_seed(seed)
        self.model, self.options = Model(), StateDictOptions(**options)
        for unit in (self.model.body, self.model.late, self.model) if sharded else ():
            fsdpc.fully_shard(unit)
        self.optimizer = make(self.model.parameters())

    def train(self, start, stop, ranks=None):
        """`ranks` are those whose batches a plain model averages."""
        ranks = ranks or [dist.get_rank()]
        for step in range(start, stop):
            self.model.thawed.requires_grad_(step >= LATE)
            self.model.paused.requires_grad_(step != 1)
            self.optimizer.zero_grad()
            (sum(score(self.model(batch(r, step), step)) for r in ranks) / len(ranks)).backward()
            self.optimizer.step()
        return self

    def state(self):
        states = get_state_dict(self.model, self.optimizer, options=self.options)
        return dict(zip(("model", "optimizer"), states, strict=True))

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder)
        return self

    def load(self, folder):
        dcp.load(saved := self.state(), checkpoint_id=folder)
        states = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(self.model, self.optimizer, **states, options=self.options)
        return self

    def weights(self):
        params = self.model.state_dict().items()
        return {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in params}


def assert_close(got, want):
    """Adam divides by the gradient's size, which magnifies the roundings of a different sum."""
    for name in want:
        assert_same(got[name], want[name], name, 10 * FP32_ROUNDING)


@pytest.mark.backends("shm", "double-nccl")
@on_ranks(2)
@pytest.mark.parametrize(
    "name",
    [
        *list(OPTIMIZERS)[:3],
        *(pytest.param(name, marks=pytest.mark.slow) for name in list(OPTIMIZERS)[3:]),
    ],
)
def test_a_job_has_the_same_bits_wherever_it_saves_or_resumes(rank, world, name, tmp_path):
    make = OPTIMIZERS[name]
    want = Job(make).train(0, END).weights()
    assert_close(want, Job(make, sharded=False).train(0, END, range(world)).weights())
    for stop in 0, 2, 4:
        saver = Job(make).train(0, stop).save(folder := tmp_path / str(stop))
        assert_same(saver.train(stop, END).weights(), want, f"saved at {stop}")
        resumed = Job(make, seed=1).load(folder).train(stop, END)
        assert_same(resumed.weights(), want, f"resumed at {stop}")
        assert_same(saver.load(folder).train(stop, END).weights(), want, f"rolled back to {stop}")


@on_ranks(2)
def test_a_job_resumes_again_and_again_with_nested_or_flattened_state(rank, world, tmp_path):
    want = Job().train(0, END).weights()
    for flatten in False, True:
        job = Job(flatten_optimizer_state_dict=flatten)
        for step in range(END):
            job.train(step, step + 1).save(folder := tmp_path / f"{flatten}{step}")
            job = Job(seed=1, flatten_optimizer_state_dict=flatten).load(folder)
        assert_same(job.weights(), want)
        assert job.model.unused not in job.optimizer.state


@on_ranks(2)
def test_state_is_kept_for_parameters_that_are_frozen_while_it_loads(rank, world, tmp_path):
    want = Job().train(0, 4).save(tmp_path).train(4, END).weights()
    job = Job(seed=1)
    job.model.requires_grad_(False)
    job.load(tmp_path)
    assert not any(param.requires_grad for param in job.model.parameters())
    job.model.requires_grad_(True)
    assert_same(job.train(4, END).weights(), want)


@on_ranks(2)
def test_state_is_loaded_into_an_optimizer_that_has_only_empty_entries(rank, world, tmp_path):
    want = Job().train(0, 2).save(tmp_path).train(2, END).weights()
    job = Job(seed=1)
    job.optimizer.state.update({param: {} for param in job.model.parameters()})
    assert_same(job.load(tmp_path).train(2, END).weights(), want)


@on_ranks(2)
def test_a_load_in_place_needs_no_set_state_dict(rank, world, tmp_path):
    want = Job().train(0, 2).save(tmp_path).train(2, END).weights()
    dcp.load((job := Job(seed=1)).state(), checkpoint_id=tmp_path)
    assert_same(job.train(2, END).weights(), want)


@on_ranks(2)
@pytest.mark.parametrize("broadcast", [False, True])
def test_a_full_state_dict_may_lack_state_too(rank, world, broadcast):
    want = Job().train(0, END).weights()
    for stop in 2, 4:
        saved = Job(full_state_dict=True, cpu_offload=broadcast).train(0, stop).state()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        job = Job(seed=1)
        set_model_state_dict(job.model, saved["model"], options=options)
        moments = saved["optimizer"] or None  # as Accelerate passes on the other ranks
        set_optimizer_state_dict(job.model, job.optimizer, moments, options=options)
        assert_same(job.train(stop, END).weights(), want)


def test_a_job_with_absent_state_resumes_on_another_world_size(tmp_path):
    def resume(rank, world):
        plain = Job(sharded=False).train(0, 2, range(2)).train(2, END, range(world))
        assert_close(Job(seed=1).load(tmp_path).train(2, END).weights(), plain.weights())

    run_ranks(lambda *_: Job().train(0, 2).save(tmp_path) and None, 2)
    run_ranks(resume, 3)


@on_ranks(2)
def test_a_save_before_the_first_step_keeps_the_gradients(rank, world, tmp_path):
    jobs = Job(), Job()
    for job in jobs:
        job.model.set_requires_gradient_sync(False)
        score(job.model(batch(rank, 0), 0)).backward()
    jobs[0].save(tmp_path)
    for job in jobs:
        job.optimizer.step()
    assert_same(jobs[0].weights(), jobs[1].weights())


DAMAGES = {
    "model.late.weight": lambda state: state["model"].pop("late.weight"),
    "optimizer.state.body.bias.exp_avg": lambda state: state["optimizer"]["state"]["body.bias"].pop(
        "exp_avg"
    ),
    "optimizer.state.": lambda state: state["optimizer"]["state"].clear(),
    "optimizer.": lambda state: state.pop("optimizer"),
}


@on_ranks(2)
def test_a_checkpoint_that_lacks_anything_else_is_refused(rank, world, tmp_path):
    for missing, damage in DAMAGES.items():
        damage(state := Job().train(0, 2).state())
        dcp.save(state, checkpoint_id=tmp_path / missing)
        with pytest.raises(CheckpointException, match=f"Missing key.*: {missing}"):
            Job().load(tmp_path / missing)


@on_ranks(2)
def test_a_parameter_that_the_saved_optimizer_did_not_have_is_refused(rank, world, tmp_path):
    Job(lambda params: ADAMW(list(params)[1:])).train(0, 2).save(tmp_path)
    with pytest.raises(RuntimeError, match="Missing optimizer state for parameter 'gain'"):
        Job().load(tmp_path)


@on_ranks(2)
def test_other_optimizers_are_saved_and_loaded_as_torch_does_it(rank, world, tmp_path):
    warnings.simplefilter("ignore")  # about a plain model on several ranks
    (ours := Job()).train(0, 2).save(tmp_path)
    plain = Job(sharded=False)
    state = get_optimizer_state_dict(plain.model, plain.optimizer)["state"]
    assert state["gain"]["step"] == 1
    with pytest.raises(CheckpointException, match="Missing key"):
        plain.load(tmp_path)
    ours.load(tmp_path)


@on_ranks(2)
def test_a_partial_load_may_widen_the_optimizer(rank, world, tmp_path):
    Job(lambda params: ADAMW(list(params)[4:])).train(0, 2).save(tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(saved := (job := Job()).state(), checkpoint_id=tmp_path, planner=planner)
    set_optimizer_state_dict(job.model, job.optimizer, saved["optimizer"])
    state = job.train(2, 3).optimizer.state
    assert (state[job.model.body.weight]["step"], state[job.model.paused.weight]["step"]) == (1, 2)


class Several(tuple):
    def step(self):
        for optimizer in self:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()


@on_ranks(2)
def test_some_of_several_optimizers_may_have_no_state(rank, world, tmp_path):
    def make(params):
        gain, _, body, bias, *late, _, _, paused, _ = params
        return Several([ADAMW([body, bias]), ADAMW([gain, *late]), torch.optim.SGD([paused], 0.1)])

    want = Job(make).train(0, 2).save(tmp_path).train(2, END).weights()
    assert_same(Job(make, seed=1).load(tmp_path).train(2, END).weights(), want)


@on_ranks(2)
def test_a_refused_checkpoint_leaves_the_optimizer_as_it_was(rank, world, tmp_path):
    DAMAGES["model.late.weight"](state := Job().train(0, 2).state())
    dcp.save(state, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointException):
        (job := Job().train(0, 4)).load(tmp_path)
    assert_same(job.train(4, END).weights(), Job().train(0, END).weights())
