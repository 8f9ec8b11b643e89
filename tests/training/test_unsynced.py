"""Gradients that wait for a sync are gradients all the same, as under DDP."""

import torch
from oracle import Descent
from scripts import scripted
from torch import nn
from toys import Stack

import fsdpc


def without_sync(job, model, count=2):
    job.set_sync(model, False)
    for _ in range(count):
        job.backward(job.loss(model))


@scripted(
    zero={
        "the model's": lambda m: m.zero_grad(),
        "the model's, in place": lambda m: m.zero_grad(set_to_none=False),
        "an optimizer's": lambda m: Descent(m.parameters()).zero_grad(),
        "an optimizer's, in place": lambda m: Descent(m.parameters()).zero_grad(False),
        "a wrapper's": lambda m: nn.ModuleList([m]).zero_grad(),
        "one unit's": lambda m: m.second.zero_grad(),
        "one layer's": lambda m: m.first[2].zero_grad(),
        "an optimizer's of some": lambda m: Descent(list(m.parameters())[::3]).zero_grad(),
        "by hand": lambda m: [setattr(p, "grad", None) for p in m.parameters()],
        "by attribute": lambda m: setattr(m.head.weight, "grad", None),
    }
)
def test_zeroing_drops_them(job, zero):
    model = job.stack()
    without_sync(job, model)
    zero(model)
    job.set_sync(model, True)
    job.train(model)


def scaled_step(model):
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=4.0)
    scaler.scale(torch.ones(()))
    scaler.step(Descent(model.parameters()))


@scripted(
    mixed=False,
    use={
        "SGD": lambda m: torch.optim.SGD(m.parameters(), 0.5).step(),
        "Adam": lambda m: torch.optim.Adam(m.parameters(), eps=0.01).step(),
        "fsdpc's AdamW": lambda m: fsdpc.optim.AdamW(m.parameters(), eps=0.01).step(),
        "an optimizer for each": lambda m: [Descent([p]).step() for p in m.parameters()],
        "a scaler": scaled_step,
        "torch's clipping": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01),
        "clipping of values": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01),
        "fsdpc's clipping": lambda m: fsdpc.clip_grad_norm_(m.parameters(), 0.01),
    },
)
def test_a_step_or_a_clipping_counts_them_once(job, use):
    model = job.stack()
    for _ in range(2):
        without_sync(job, model)
        job.average()
        use(model)
        job.see_gradients()
        job.see_parameters()
    job.set_sync(model, True)
    job.train(model, steps=1)


@scripted()
def test_many_of_them_add_up_in_the_master_dtype(job):
    model = job.shard(nn.Linear(8, 5), "")
    without_sync(job, model, 32)
    job.set_sync(model, True)
    job.train(model, steps=1)


@scripted(count={"synced at once": 0, "accumulated": 2})
def test_a_divide_factor_on_a_root_without_parameters_is_that_of_the_model(job, count):
    model = job.shard(Stack(), "first", "second", "head", "")
    job.only_sharded(model, "set_gradient_divide_factor", 8 * job.world)
    for p in () if job.is_sharded else model.parameters():
        p.register_hook(lambda gradient: gradient / 8)
    without_sync(job, model, count)
    job.set_sync(model, True)
    job.train(model)


@scripted()
def test_a_step_reduces_what_its_closure_leaves_unsynced(job):
    model = job.stack()
    job.set_sync(model, False)

    def closure():
        job.loss(model).backward()
        job.average()

    torch.optim.SGD(model.parameters(), lr=0.25).step(closure)
    job.see_parameters()
