"""Hooks on parameters, and backwards that name them, work as if the shards were in the graph."""

import warnings

import torch
from oracle import score
from scripts import Assembly, pattern, scripted, whole
from torch import nn
from toys import Stack, mlp


def before_sharding(job, hook_up):
    hook_up(model := Stack())
    return job.shard(model, *Stack.UNITS)


def after(event):
    def prepare(job, hook_up):
        event(job, model := job.stack())
        hook_up(model)
        return model

    return prepare


def before(event):
    def prepare(job, hook_up):
        hook_up(model := job.stack())
        event(job, model)
        return model

    return prepare


MOMENTS = {
    "before sharding": before_sharding,
    "after sharding": after(lambda job, model: None),
    "after a forward": after(lambda job, model: job.loss(model)),
    "after a step": after(lambda job, model: job.train(model, steps=1)),
    "before a cast": before(lambda job, model: model.double().float()),
    "before loading": before(lambda job, model: model.load_state_dict(Stack().state_dict())),
}


def zero_in_place(gradient):
    gradient = gradient.clone()
    gradient[1:4] = 0
    return gradient


@scripted(
    prepare=MOMENTS,
    hook={
        "a mask": lambda g: g * (torch.arange(len(g)) % 3 == 0)[:, None],
        "rows": zero_in_place,
        "a clamp": lambda g: g.clamp(-0.01, 0.01),
        "centred": lambda g: g - g[0],
    },
)
def test_a_hook_changes_each_ranks_whole_gradient_until_it_is_removed(job, prepare, hook):
    def hook_up(model):
        handles.extend(p.register_hook(hook) for p in (model.head.weight, model.first[0].weight))

    handles = []
    model = prepare(job, hook_up)
    job.train(model)
    handles[0].remove()
    job.train(model, steps=1)


def looped():
    """Its block runs twice."""
    parts = {"first": mlp(), "second": mlp(), "head": nn.Linear(8, 5)}
    return Assembly(lambda m, x: m.head(m.second(m.first(m.second(x)))), **parts)


MODELS = {"a stack": Stack, "a block that runs twice": looped}


@scripted(mixed=False, build=MODELS)
def test_a_hook_runs_once_in_a_backward_on_the_sum_of_all_uses(job, build):
    def hook(gradient):
        job.see(gradient, "the hook's argument")
        return gradient + 1

    model = job.shard(build(), *Stack.UNITS)
    model.second[0].bias.register_hook(hook)
    job.train(model)


PICKS = {
    "all": lambda m: list(m.parameters()),
    "a block": lambda m: list(m.first.parameters()),
    "attributes": lambda m: [m.head.weight, m.second[0].bias],
}
WHEN = {"picked before forward": True, "picked after forward": False}


def loss_and_picks(job, model, pick, early):
    picks = pick(model)
    return job.loss(model), picks if early else pick(model)


@scripted(pick=PICKS, early=WHEN)
def test_a_backward_gives_gradients_to_its_inputs_alone(job, pick, early):
    model = job.stack()
    for _ in range(2):
        loss, inputs = loss_and_picks(job, model, pick, early)
        job.backward(loss, inputs=inputs)
        job.step()
    job.train(model, steps=1)


@scripted(
    mixed=False, pick={name: PICKS[name] for name in ["all", "a block"]}, early=WHEN, build=MODELS
)
def test_autograd_grad_gives_averaged_gradients_and_stores_none(job, pick, early, build):
    model = job.shard(build(), *Stack.UNITS)
    loss, inputs = loss_and_picks(job, model, pick, early)
    gradients = torch.autograd.grad(loss, inputs)
    job.see_gradients()
    for p, gradient in zip(inputs, gradients, strict=True):
        p.grad = gradient
    job.average()
    job.see_gradients()
    job.step()
    job.train(model, steps=1)


def by_backward(loss, params):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using backward.. with create_graph")
        loss.backward(create_graph=True)
    gradients = [p.grad for p in params]
    for p in params:
        p.grad = None
    return gradients


@scripted(
    mixed=False,
    differentiate={
        "backward": by_backward,
        "autograd.grad": lambda loss, params: torch.autograd.grad(loss, params, create_graph=True),
    },
    square={
        "of the whole": lambda g: whole(g).square().sum(),
        "of the shards": lambda g: g.square().sum(),
    },
)
def test_a_loss_may_have_a_penalty_on_the_gradients(job, differentiate, square):
    def loss(model):
        params = list(model.parameters())
        value = score(model(pattern(4, 8)))  # so that each rank's gradient is the mean
        return value + sum(map(square, differentiate(value, params)))

    job.train(job.stack(), loss)


def step_in_backward(job, model, microbatches, clip):
    def step(p):
        if clip:
            nn.utils.clip_grad_norm_(p, 0.05)
        optimizers[p].step()
        optimizers[p].zero_grad()

    optimizers = {p: torch.optim.Adam([p], lr=0.05, eps=0.01) for p in model.parameters()}
    for p in optimizers if job.is_sharded else ():
        p.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        for left in reversed(range(microbatches)):
            job.set_sync(model, left == 0)
            job.loss(model).backward()
        job.average()
        for p in () if job.is_sharded else optimizers:
            step(p)
        job.see_parameters()


@scripted(
    mixed=False,
    build=MODELS,
    microbatches={"one batch": 1, "three microbatches": 3},
    clip={"unclipped": False, "each clipped": True},
)
def test_an_optimizer_in_a_hook_steps_once_with_the_whole_sum(job, build, microbatches, clip):
    step_in_backward(job, job.shard(build(), *Stack.UNITS), microbatches, clip)


@scripted(mixed=False)
def test_so_it_does_beside_an_all_reduce_hook(job):
    model = job.shard(looped(), *Stack.UNITS)
    job.only_sharded(model.second, "set_all_reduce_hook", lambda flat: None)
    step_in_backward(job, model, 1, False)


@scripted(mixed=False, build=MODELS, microbatches={"one batch": 1, "two microbatches": 2})
def test_an_all_reduce_hook_runs_once_for_a_step(job, build, microbatches):
    model = job.shard(build(), *Stack.UNITS)
    job.only_sharded(model.second, "set_all_reduce_hook", lambda flat: flat.add_(0.25))
    for left in reversed(range(microbatches)):
        job.set_sync(model, left == 0)
        job.loss(model).backward()
    job.average()
    for p in () if job.is_sharded else model.second.parameters():
        p.grad += 0.25
    job.see_gradients()


@scripted()
def test_an_all_reduce_hook_gives_no_gradient_to_a_parameter_that_no_rank_used(job):
    model = job.shard(Assembly(lambda m, x: m.used(x), idle=mlp(), used=mlp()), "")
    job.only_sharded(model, "set_all_reduce_hook", lambda flat: flat.mul_(1))
    job.train(model)
