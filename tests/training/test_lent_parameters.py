"""A forward may leave a unit gathered. `parameters()` and attributes still mean the weights."""

import copy
import pickle

import torch
from oracle import Descent
from scripts import pattern, scripted
from torch import nn
from toys import Stack

import fsdpc


def validate(job, model):
    with torch.inference_mode():
        job.see(model(job.batch()))


# Each leaves some units gathered, in some setups.
PASSES = {
    "nothing": lambda job, model: None,
    "a metric": lambda job, model: job.see(job.loss(model).item() > 0),
    "an evaluation": lambda job, model: job.evaluate(model),
    "inference": validate,
    "a block alone": lambda job, model: job.see(model.second(job.batch())),
}


def scale_gradients(model):
    for p in model.parameters():
        p.grad.mul_(0.5)


def replace_gradients(model):
    for p in model.parameters():
        p.grad = p.grad.sign() / 8


def descend_by_hand(model):
    with torch.no_grad():
        for p in model.parameters():
            p -= p.grad / 2


GRADIENT_EDITS = {
    "clip the norm": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01),
    "clip the largest": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01, "inf"),
    "clip values": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01),
    "fsdpc's clipping": lambda m: fsdpc.clip_grad_norm_(m.parameters(), 0.01),
    "clip an attribute": lambda m: nn.utils.clip_grad_norm_(m.head.weight, 0.01),
    "scale": scale_gradients,
    "replace": replace_gradients,
    "descend by hand": descend_by_hand,
    "zero rows by attribute": lambda m: m.head.weight.grad.__setitem__(slice(1, 4), 0),
    "zero a column through data": lambda m: m.head.weight.grad.data[:, 6].zero_().sum(),
    "drop by attribute": lambda m: setattr(m.head.weight, "grad", None),
    "set by attribute": lambda m: setattr(m.head.weight, "grad", pattern(5, 8)),
    "zero a layer": lambda m: m.head.zero_grad(set_to_none=False),
}


@scripted(mixed=False, edit=GRADIENT_EDITS, between=PASSES)
def test_what_is_done_to_gradients_after_another_forward_is_done_to_the_real_ones(
    job, edit, between
):
    model = job.stack()
    job.backward(job.loss(model))
    between(job, model)
    job.see(edit(model), "the edit's result")
    job.see_gradients()
    job.step()
    job.evaluate(model)


ZEROINGS = {
    "the model's": lambda m: m.zero_grad(),
    "a wrapper's": lambda m: nn.Sequential(m).zero_grad(),
    "a wrapper's, in place": lambda m: nn.ModuleDict({"m": m}).zero_grad(set_to_none=False),
    "a new optimizer's": lambda m: Descent(m.parameters()).zero_grad(),
    "by hand": lambda m: [setattr(p, "grad", None) for p in m.parameters()],
    "by attribute": lambda m: [p.grad.zero_() for p in (m.head.weight, m.second[0].bias)],
}


@scripted(zero=ZEROINGS)
def test_gradients_may_be_zeroed_between_a_forward_and_its_backward(job, zero):
    model = job.stack()
    job.backward(job.loss(model))
    loss = job.loss(model)
    zero(model)
    job.backward(loss)


@scripted(
    before=PASSES,
    pick={
        "parameters()": lambda m: m.parameters(),
        "attributes": lambda m: [m.head.weight, m.second[2].bias],
        "the state": lambda m: m.state_dict(keep_vars=True).values(),
    },
)
def test_an_optimizer_may_be_built_after_a_forward(job, before, pick):
    model = job.stack()
    before(job, model)
    optimizer = Descent(pick(model))
    for _ in range(2):
        job.backward(job.loss(model))
        job.step(optimizer)
        model.zero_grad()


@scripted(
    before=PASSES,
    freeze={
        "a layer": lambda m: m.head.requires_grad_(False),
        "an attribute": lambda m: m.head.weight.requires_grad_(False),
        "by assignment": lambda m: setattr(m.second[0].bias, "requires_grad", False),
    },
)
def test_freezing_after_a_forward_lasts(job, before, freeze):
    model = job.stack()
    before(job, model)
    freeze(model)
    job.see([p.requires_grad for p in model.parameters()])
    job.train(model)


def unshard_and_reshard(job, model):
    job.only_sharded(model, "unshard")
    job.see(model.head.bias.no_decay)
    job.only_sharded(model, "reshard")


@scripted(
    event=PASSES
    | {
        "a cast": lambda job, model: model.double().float(),
        "a cast after a forward": lambda job, model: (job.loss(model), model.half().float()),
        "loading": lambda job, model: model.load_state_dict(model.state_dict()),
        "unshard": unshard_and_reshard,
        "training": lambda job, model: job.train(model, steps=1),
    }
)
def test_attributes_stay_with_a_parameter(job, event):
    def marks(p):
        return [getattr(p, key, None) for key in ("no_decay", "rate", "is_gone")]

    model = Stack()
    for p in model.head.bias, model.first[0].bias:
        p.no_decay = p.is_gone = True
    job.shard(model, *Stack.UNITS)
    model.second[0].weight.rate = 2
    event(job, model)
    model.head.weight.rate = 3
    del model.head.bias.is_gone
    job.see([marks(model.head.weight), marks(model.head.bias)], "by attribute")
    job.see([*map(marks, model.parameters())], "in parameters()")
    if not job.setup.compute:  # where the plain model's forward sees a cast
        model.first[0].register_forward_pre_hook(lambda layer, _: job.see(marks(layer.bias)))
    job.train(model, steps=1)
    job.see([*map(marks, model.parameters())], "after a step")


def penalty_by_attribute(job, model):
    weight = model.head.weight
    job.train(model, lambda m: job.loss(m) + (job.batch() @ weight.t()).square().mean())


def second_backward(job, model):
    loss, side = job.loss(model), model.head(job.batch().requires_grad_()).square().mean()
    job.backward(loss)
    job.backward(side)


def clip_what_was_listed(job, model):
    listed = [model.head.weight, model.head.bias]
    job.backward(job.loss(model))
    job.see(nn.utils.clip_grad_norm_(listed, 0.01))


def swap_and_restore(job, model):
    old = model.head.weight.data
    model.head.weight.data = pattern(5, 8)
    job.evaluate(model)
    model.head.weight.data = old


def one_rate_for_the_head(job, model):
    head = model.head.weight
    others = [p for p in model.parameters() if p is not head]
    job.backward(job.loss(model))
    job.step(torch.optim.SGD([{"params": [head], "lr": 0.5}, {"params": others}], lr=0.125))


def train_a_copy_of_the_head(job, model):
    if job.setup.reshard in (None, False):
        for head in copy.deepcopy(model.head), pickle.loads(pickle.dumps(model.head)):
            head(pattern(4, 8)).square().mean().backward()
            Descent(head.parameters()).step()
            job.see(head(pattern(4, 8)))


LATER_USES = {
    use.__name__: use
    for use in (
        penalty_by_attribute,
        second_backward,
        clip_what_was_listed,
        swap_and_restore,
        one_rate_for_the_head,
        train_a_copy_of_the_head,
    )
}


@scripted(mixed=False, use=LATER_USES)
def test_a_weight_that_was_read_after_a_forward_stays_the_weight(job, use):
    model = job.stack()
    job.evaluate(model)
    use(job, model)
    job.train(model)
