"""Backwards that enter a unit past its outputs, or find it resharded by hand."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from oracle import batch, score
from ranks import on_ranks
from scripts import Assembly, scripted
from torch import nn
from torch.nn import functional as F
from toys import mlp

import fsdpc
from fsdpc._units import detours


def tapped(layer, run):
    """A layer's output during `run()`."""
    kept = []
    with layer.register_forward_hook(lambda _, __, output: kept.append(output)):
        run()
    return kept[0]


def chain(m, x):
    return m.last(m.second(m.first(m.stem(x))))


def tower(function=chain):
    return Assembly(
        function, stem=nn.Linear(8, 8), first=mlp(), second=mlp(), last=mlp(), head=nn.Linear(8, 8)
    )


def inner_feature(m, x):
    return tapped(m.second[0], lambda: chain(m, x))[:, :8]


def through_an_attribute(m, x):
    hidden = m.stem(x)
    kept = tapped(m.first[0], lambda: m.first(hidden))[:, :8]
    with m.last[0].register_forward_pre_hook(lambda _, args: args[0] + kept):
        return m.last(m.second(hidden)).tanh()


def of_an_earlier_call(m, x):
    kept = []
    with m.first[1].register_forward_hook(lambda *args: kept.extend([args[1][0], args[2]])):
        m.first(m.stem(x))
    return m.first(kept[0][:, :8]) + kept[1][:, :8]


def call(m, x):
    return m(x)


TAPS = {
    "inside a later unit": (through_an_attribute, call),
    "by another call of its unit": (of_an_earlier_call, call),
    "by the loss": (chain, lambda m, x: tapped(m.second[0], lambda: m(x))),
    "in the first unit": (chain, lambda m, x: tapped(m.first[0], lambda: m(x))),
    "in the root's own layer": (chain, lambda m, x: tapped(m.stem, lambda: m(x.requires_grad_()))),
    "at a unit's output": (chain, lambda m, x: tapped(m.second, lambda: m(x.requires_grad_()))),
    "by the root": (lambda m, x: m.head(inner_feature(m, x)), call),
    "by a later unit": (lambda m, x: m.last(inner_feature(m, x)), call),
    "in two forwards": (
        chain,
        lambda m, x: tapped(m.second[0], lambda: m(x)) * tapped(m.second[0], lambda: m(-x)),
    ),
}


@scripted(mixed=False, tap=TAPS, frozen={"trainable": False, "frozen": True})
def test_a_loss_may_use_only_a_feature_from_inside_a_unit(job, tap, frozen):
    model = tower(tap[0])
    model.second.requires_grad_(not frozen)
    job.shard(model, "first", "second", "last", "")
    if job.setup.reshard is not False:
        job.only_sharded(model, "set_reshard_after_forward", True)
    job.train(model, lambda m: score(tap[1](m, job.batch())), steps=3)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ hidden if ctx.needs_input_grad[1] else None


def compute_weight(job, layer):
    return layer.weight.to(job.dtype)


def reshard_all(job, model):
    for module in model.modules():
        if isinstance(module, fsdpc.FSDPModule):
            module.reshard()


def evaluate_and_reshard(job, model):
    job.evaluate(model)
    reshard_all(job, model)


BETWEEN = {
    "reshard": reshard_all,
    "evaluate and reshard": evaluate_and_reshard,
    "state_dict": lambda job, model: model.state_dict(),
    "nothing": lambda job, model: None,
}
PRODUCTS = {"linear": F.linear, "custom": Fused.apply}
TRAINED = {"all": "", "the body": "body", "the head": "head"}


@scripted(between=BETWEEN, product=PRODUCTS, trained=TRAINED)
def test_a_parent_may_read_the_weight_of_a_list_module_that_it_never_calls(
    job, between, product, trained
):
    def fused(m, x):
        return product(m.norm(m.body(x)), compute_weight(job, m.head)).tanh()

    model = Assembly(fused, body=mlp(), norm=nn.LayerNorm(8), head=nn.Linear(8, 8, bias=False))
    model.requires_grad_(False).get_submodule(trained).requires_grad_(True)
    job.shard(model, "body", ["norm", "head"], "")

    def loss(model):
        value = job.loss(model)
        between(job, model)
        return value

    job.train(model, loss)


@scripted(between=BETWEEN, product=PRODUCTS, trained=TRAINED)
def test_a_loss_may_read_a_weight_that_is_resharded_before_backward(job, between, product, trained):
    model = Assembly(lambda m, x: m.body(x), body=mlp(), head=nn.Linear(8, 8, bias=False))
    model.requires_grad_(False).get_submodule(trained).requires_grad_(True)
    job.shard(model, "body", "")

    def loss(model):
        job.only_sharded(model, "unshard")
        value = score(product(model(job.batch()), compute_weight(job, model.head)))
        between(job, model)
        return value

    job.train(model, loss)


class Sealed:
    def __init__(self, value):
        self.open = lambda: value


@scripted()
def test_an_output_in_an_object_may_be_resharded_before_backward(job):
    model = job.shard(tower(lambda m, x: Sealed(m.head(chain(m, x)))), "first", "second", "")

    def loss(model):
        value = score(model(job.batch()).open())
        reshard_all(job, model)
        return value

    job.train(model, loss)


@scripted()
def test_a_hook_may_reshard_a_unit_in_the_middle_of_its_backward(job):
    model = job.shard(tower(), "first", "second", "last", "")

    def hook(layer, args, output):
        output.register_hook(lambda _: reshard_all(job, model))

    model.second[0].register_forward_hook(hook)
    job.train(model)


@scripted()
def test_a_feature_has_its_gradient_by_the_input_each_time(job):
    model, x = job.shard(tower(), "first", "second", "last", ""), job.batch().requires_grad_()
    found = tapped(model.second[0], lambda: model(x))
    for row in found:
        job.see(torch.autograd.grad(score(row), x, retain_graph=True)[0])


@scripted(mixed=False)
def test_a_retained_graph_has_its_features_after_another_forward(job):
    model, critic = job.shard(tower(), "first", "second", "last", ""), job.shard(mlp(), "")
    outputs = []
    found = tapped(model.second[0], lambda: outputs.append(model(job.batch())))
    job.backward(score(outputs[0]), retain_graph=True)
    job.backward(score(critic(found[:, :8])))


@scripted(mixed=False)
def test_a_hooked_side_branch_may_have_its_backward_after_the_main_one(job):
    def forked(m, x):
        m.head(x.detach().requires_grad_())
        return m.stem(x)

    model, outputs = job.shard(nn.Sequential(mlp(), tower(forked)), "0", "1", ""), []
    model[1].head.register_forward_hook(lambda *args: outputs.append(args[2]))
    job.backward(score(model(job.batch())))
    job.backward(score(outputs[0]))


@scripted(mixed=False)
def test_a_penalty_on_a_features_gradient_may_be_resharded_before_its_backward(job):
    def penalty(model):
        x = job.batch().requires_grad_()
        found = tapped(model.second[1], lambda: model(x))
        value = torch.autograd.grad(score(found), x, create_graph=True)[0].square().sum()
        reshard_all(job, model)
        return value

    job.train(job.shard(tower(), "first", "second", "last", ""), penalty)


@scripted(mixed=False, source={"a leaf": nn.Identity, "a plain layer": lambda: nn.Linear(8, 8)})
def test_a_frozen_models_feature_has_its_gradient(job, source):
    model, before = job.shard(mlp().requires_grad_(False), ""), source()
    job.only_sharded(model, "set_reshard_after_forward", True)
    x = nn.Parameter(job.batch())
    job.see(torch.autograd.grad(score(tapped(model[0], lambda: model(before(x)))), x)[0])


@pytest.mark.backends("shm")
@on_ranks(2, pg_timeout=10)
def test_a_plain_graph_with_the_same_node_numbers_gathers_nothing(rank, world):
    model = fsdpc.fully_shard(mlp(), reshard_after_forward=True)
    pending = score(model(batch(rank, 0)))
    x = torch.ones(3, requires_grad=True)

    def count_up():
        y = x
        while y.grad_fn is None or y.grad_fn._sequence_nr() < pending.grad_fn._sequence_nr():
            y = y + 1
        return y.sum()

    if rank == 0:
        with ThreadPoolExecutor() as pool:
            pool.submit(count_up).result().backward()
        assert x.grad.tolist() == [1, 1, 1]
    dist.barrier()
    pending.backward()


@pytest.mark.backends("shm")
@on_ranks(1)
def test_a_plain_backward_never_scouts_inside_the_blocks(rank, world):
    model = tower(lambda m, x: m.head(m.last(m.second(m.first(m.stem(x))).tanh())))
    for module in model.first, model.second, model.last, model:
        fsdpc.fully_shard(module)
    looks, spans_at = [], detours.Timeline.spans_at
    detours.Timeline.spans_at = lambda *args: looks.append(args[1]) or spans_at(*args)
    for step in range(2):
        inner = tapped(model.second[1], lambda step=step: looks.append(model(batch(0, step))))
        score(looks.pop()).backward()
        assert looks and inner.grad_fn._sequence_nr() not in looks


@pytest.mark.backends("shm")
@on_ranks(1)
def test_the_backwards_of_other_models_get_only_a_glance(rank, world):
    score(fsdpc.fully_shard(mlp())(batch(0, 0))).backward()
    plain, looks = nn.Sequential(*(mlp() for _ in range(20))), []
    detours.Timeline.spans_at = lambda *args: looks.append(args) or []
    score(plain(batch(0, 0))).backward()
    assert len(looks) == detours._GLANCE
