"""The gradient of a tensor that crosses a unit's edge counts every use, inside the unit and out."""

import itertools
import types

import pytest
import torch
from oracle import FP32_ROUNDING, assert_same, batch, batch_loss, score
from parts import Box, chain, nested, shows_shards
from ranks import on_ranks

SHAPES = (4, 8), (2, 2, 8)  # on three dimensions a Linear returns a view
LEFT_BEHIND = []


def edited(part, x):
    return x.mul_(chain(part, torch.ones_like(x)))


def edited_through_a_view(part, x):
    x[0].add_(chain(part, torch.ones_like(x))[0])
    return x


def edited_and_used(part, x):
    return chain(part, x.add_(part.a.bias))


def in_attribute(part, side):
    part.side = side


def in_layer(part, side):
    part.b.notes = {"losses": [side]}


def in_object(part, side):
    part.notes = Box(types.SimpleNamespace(side=side))


def with_side_loss(keep, pack=lambda y, x: y):
    def inner(part, x):
        y = chain(part, x)
        keep(part, side := score(y * part.a.bias))
        hide(side)
        return pack(y, x)

    return inner


def with_side_loss_in_global(part, x):
    y = chain(part, x)
    LEFT_BEHIND.append(score(y * part.a.bias))
    return y


def with_side_loss_and_a_logged_number(part, x):
    y = with_side_loss(in_attribute)(part, x)
    part.logged = y.abs().mean().item()
    return y


def hide(side):
    """Keep it where no search of a call's surroundings leads."""
    LEFT_BEHIND.append(side)


INNERS = {
    "a result": chain,
    "the input": lambda p, x: x,
    "the input and a result": lambda p, x: (x, chain(p, x)),
    "the input twice": lambda p, x: [chain(p, x), x, {"again": x}],
    "a view of the input": lambda p, x: (chain(p, x), x[1:]),
    "the edited input": edited,
    "the input, edited through a view": edited_through_a_view,
    "a result of the edited input": edited_and_used,
    "the edited input and a result": lambda p, x: (edited_and_used(p, x), x),
    "a result and its view": lambda p, x: (y := chain(p, x), y[1:]),
    "two results": lambda p, x: (p.a(x), p.b(x)),
    "a side loss in an attribute": with_side_loss(in_attribute),
    "a side loss in a layer": with_side_loss(in_layer),
    "a side loss in an object": with_side_loss(in_object),
    "a side loss in a global": with_side_loss_in_global,
    "a side loss and a logged number": with_side_loss_and_a_logged_number,
    "a side loss and the input": with_side_loss(in_attribute, lambda y, x: (y, x)),
}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items for tensor in tensors_in(item)]


def crossing(part, x):
    """Returns a loss, and leaves in `part.seen` the tensors that went into `inner` or came out."""
    given = part.a(x) * 2
    returned = tensors_in(part.inner(given))
    seen = part.seen[:] = [given, *returned]
    loss = sum(score(part.b(tensor) * (i + 1)) for i, tensor in enumerate(seen))
    while LEFT_BEHIND:
        loss = loss + LEFT_BEHIND.pop()
    return loss


def forward(model, rank, index, shape):
    model.seen = seen = []
    loss = model(batch(rank, index, shape))
    del model.seen
    return loss, seen


@pytest.mark.parametrize("name", INNERS)
@on_ranks(2)
def test_what_crosses_a_unit_gets_the_gradient_of_all_its_uses(rank, world, name):
    def observe(model, shape):
        loss, seen = forward(model, rank, 0, shape)
        hooked = [[] for _ in seen]
        for tensor, gradients in zip(seen, hooked, strict=True):
            tensor.retain_grad()
            tensor.register_hook(gradients.append)
        asked = [torch.autograd.grad(loss, tensor, retain_graph=True)[0] for tensor in seen]
        for tensor, gradients in zip(seen, hooked, strict=True):
            tensor.grad = None
            gradients.clear()
        loss.backward()
        same_object = [a is b for a, b in itertools.combinations(seen, 2)]
        return same_object, [*asked, *(t.grad for t in seen), *itertools.chain(*hooked)]

    for shape in SHAPES:
        twins = nested(rank, world, INNERS[name], crossing)
        got, want = observe(twins.model, shape), observe(twins.oracle.replica(rank), shape)
        assert got[0] == want[0] and shows_shards(twins.model)
        for pair in zip(got[1], want[1], strict=True):
            assert_same(*pair, f"gradient of shape {shape}", FP32_ROUNDING)
        twins.oracle.backward(lambda m, r, i, shape=shape: forward(m, r, i, shape)[0], 0)
        twins.check_gradients(FP32_ROUNDING)


@on_ranks(2)
def test_a_side_loss_that_cannot_be_found_may_use_the_weights(rank, world):
    def alone(part, x):
        y = chain(part, x)
        hide(score(part.b(y)))
        return y

    def between_outputs(part, x):
        y = part.a(x)
        hide(score(part.b(y)))
        return y, part.a(x)

    def after_one_that_is_found(part, x):
        y = with_side_loss(in_attribute)(part, x)
        hide(score(part.b(y)))
        return y

    for inner, shape in itertools.product(
        (alone, between_outputs, after_one_that_is_found), SHAPES
    ):
        twins = nested(rank, world, inner, crossing)
        forward(twins.model, rank, 0, shape)[0].backward()
        twins.oracle.backward(lambda m, r, i, shape=shape: forward(m, r, i, shape)[0], 0)
        twins.check_gradients(FP32_ROUNDING)


@on_ranks(2)
def test_a_hook_that_forward_puts_on_its_input_may_use_the_weights(rank, world):
    def inner(part, x):
        x.register_hook(lambda grad, weight=part.a.weight: grad @ weight.detach())
        return chain(part, x)

    def edits_afterwards(part, x):
        x.register_hook(lambda grad, weight=part.a.weight: grad @ weight.detach())
        return chain(part, x.add_(1))

    def beside_other_work(part, x):
        hidden = part.a(x)
        return part.b(hidden) + part.inner(hidden) + part.inner(hidden + 1)

    for function in inner, edits_afterwards:
        nested(rank, world, function).train()
    twins = nested(rank, world, inner, beside_other_work)
    batch_loss(twins.model, rank, 0).backward()
    twins.oracle.backward(batch_loss, 0)
    twins.check_gradients(FP32_ROUNDING)
    assert shows_shards(twins.model)


@on_ranks(2)
def test_a_leaf_that_is_given_at_every_step_collects_no_hooks(rank, world):
    twins = nested(rank, world)
    x = batch(rank, 0).requires_grad_()
    for _ in range(5):
        score(twins.model(x)).backward()
    assert len(x._backward_hooks or ()) <= 1
