"""Ways of training that call a model, or parts of it, out of the usual order."""

import warnings

import pytest
import torch
from oracle import BF16, score
from scripts import Assembly, scripted
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Stack, mlp


@scripted(mixed=False)
def test_a_target_from_the_same_autocast_block_does_not_cut_the_graph(job):
    def loss(model):
        # The plain model would find the target's casts, which have no graph, in the cache.
        with torch.autocast(torch.get_default_device().type, BF16, cache_enabled=job.is_sharded):
            with torch.no_grad():
                target = model(job.batch())
            return score(model(job.batch()) * target)

    job.train(job.stack(), loss)


class RowByRow(torch.autograd.Function):
    """Keeps no activations. Given the weights, it returns their gradients and stores none."""

    @staticmethod
    def forward(ctx, layer, x, *weights):
        ctx.layer, ctx.x, ctx.weights = layer, x.detach(), weights
        return torch.stack([*map(layer, x)])

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, grads):
        x, sums = ctx.x.requires_grad_(), [0] * len(ctx.weights)
        for i, grad in enumerate(grads):
            y = ctx.layer(x[i])
            if ctx.weights:
                terms = torch.autograd.grad(y, ctx.weights, grad, retain_graph=True)
                sums = [*map(torch.add, terms, sums)]
            y.backward(grad, inputs=[x] if ctx.weights else None)
        return None, x.grad, *sums


@scripted(
    mixed=False,
    way={
        "nested backwards inside a unit": (False, ["1", ""]),
        "nested backwards of a unit": (False, ["1.inner", "1", ""]),
        "autograd.grad inside a unit": (True, ["1", ""]),
        "autograd.grad inside the root": (True, [""]),
    },
)
def test_the_gradients_of_a_layer_that_runs_in_tiles_add_up(job, way):
    def forward(m, x):
        return x * RowByRow.apply(m.inner, x, *(m.inner.parameters() if way[0] else ()))

    job.train(job.shard(nn.Sequential(mlp(), Assembly(forward, inner=mlp()), mlp()), *way[1]))


@scripted(
    mixed=False,
    units={"a unit": ["body", "head", ""], "a unit with the norm": ["body", ["norm", "head"], ""]},
)
def test_a_head_may_have_a_backward_for_each_chunk_before_the_bodys(job, units):
    def loss(model):
        hidden = model(job.batch(6))
        leaf = hidden.detach().requires_grad_()
        for chunk in leaf.split(2):
            score(model.head(chunk)).backward()
        return torch.dot(hidden.flatten(), leaf.grad.flatten())

    parts = {"body": mlp(), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 5)}
    job.train(job.shard(Assembly(lambda m, x: m.norm(m.body(x)), **parts), *units), loss)


def adapted():
    def forward(m, x):
        return m.base(x) + m.adapter(x) if m.is_on else m.base(x)

    return Assembly(forward, base=mlp().requires_grad_(False), adapter=mlp(hidden=3), is_on=True)


@scripted(first={"the reference first": True, "the reference last": False})
def test_adapters_may_be_off_and_frozen_for_a_reference_pass(job, first):
    def switch(model, on):
        for layer in model:
            layer.is_on = on
            layer.adapter.requires_grad_(on)

    @torch.no_grad()
    def reference(model):
        switch(model, False)
        output = model(job.batch())
        switch(model, True)
        return output

    def loss(m):
        return score(reference(m) * m(job.batch()) if first else m(job.batch()) * reference(m))

    job.train(job.shard(nn.Sequential(adapted(), adapted()), "0", ""), loss)


@scripted()
def test_a_critic_may_be_frozen_for_the_generators_forward_alone(job):
    def generators_loss(critic):
        critic.requires_grad_(False)
        loss = score(critic(generator(job.batch())))
        critic.requires_grad_(True)
        return loss

    generator, critic = job.shard(nn.Sequential(mlp(), mlp()), "0", ""), job.stack()
    for _ in range(2):
        job.train(critic, generators_loss, steps=1)
        job.train(critic, lambda m: score(m(generator(job.batch()).detach())), steps=1)


@scripted(
    reentrant={"reentrant": True, "not reentrant": False},
    units={"in the root": [""], "in a unit": ["1", ""], "of a unit": ["1.inner", "1", ""]},
)
def test_an_evaluation_may_come_before_the_backward_of_a_checkpoint(job, reentrant, units):
    def forward(m, x):
        h = m.outer(x)
        return checkpoint(m.inner, h, use_reentrant=reentrant) if h.requires_grad else m.inner(h)

    def loss(model):
        value = job.loss(model)
        job.evaluate(model)
        return value

    model = nn.Sequential(mlp(), Assembly(forward, outer=mlp(), inner=mlp()))
    job.train(job.shard(model, *units), loss)


@scripted(mixed=False)
def test_two_roots_of_one_loss_may_share_a_unit(job):
    shared = job.shard(mlp(), "")
    actor, critic = (job.shard(nn.Sequential(mlp(), shared, mlp()), "") for _ in range(2))
    job.train(actor, lambda _: score(actor(x := job.batch()) - critic(x)), steps=3)


@scripted(mixed=False)
def test_a_unit_that_is_tied_to_its_parent_may_be_called_by_the_root_too(job):
    shared, head = nn.Linear(8, 8), nn.Linear(8, 8)
    head.weight = shared.weight
    model = nn.Sequential(shared, nn.Sequential(shared, nn.Tanh(), head))
    job.train(job.shard(model, "0", "1", ""))


@pytest.mark.slow
@scripted(mixed=False)
def test_a_compiled_forward_may_cast_its_own_unit(job):
    model = job.shard(Assembly(lambda m, x: m.float().body(x), body=Stack()), "")
    torch.compiler.reset()
    # Dynamo says so of its own doing, where a graph breaks.
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
    job.train(torch.compile(model, backend="eager"))
