"""What goes into and out of a unit behaves as it would without sharding."""

import collections
import dataclasses
import types

import pytest
import torch
from oracle import BF16, FP32, FP32_ROUNDING, assert_same, batch, batch_loss, score
from parts import Box, around, chain, nested, shows_shards
from ranks import on_ranks

from fsdpc import MixedPrecisionPolicy


def train_each(rank, world, models, **options):
    for name, (inner, outer) in models.items():
        print(name)
        twins = nested(rank, world, inner, outer, **options)
        for _ in range(2):
            twins.backward()
            assert shows_shards(twins.model)
            twins.step()


def edit_first_use_second(part, x):
    first, second = part.inner(part.a(x))
    first.mul_(2)
    return part.b(second.reshape(4, 8))


def use_one(index):
    return lambda part, x: part.b(part.inner(part.a(x))[index])


def with_hidden(part, x):
    return part.b(hidden := part.a(x).tanh()), hidden


def view_then_side_loss(part, x):
    y = part.a(x).view(4, 8)
    part.side = score(part.b(y * 1))
    return y


def edit_and_add_side_loss(part, x):
    return part.b(part.inner(part.a(x)).add_(1)) + part.inner.side


def pair_then_side_loss(part, x):
    y = part.a(x)
    part.side = score(part.b(y))
    return y, x.sum()


def deposit(part, x, features):
    features.append(hidden := part.a(x).tanh())
    return part.b(hidden)


def use_deposit_only(part, x):
    part.inner(part.a(x), features := [])
    return part.b(features[0])


ALIASES = {
    "one tensor twice": (lambda p, x: (y := chain(p, x), y), edit_first_use_second),
    "a tensor and its view": (lambda p, x: (y := chain(p, x), y.view(-1)), edit_first_use_second),
    "a view and its base": (lambda p, x: ((y := chain(p, x))[1:], y), edit_first_use_second),
    "two views": (lambda p, x: ((y := chain(p, x))[1:], y.view(-1)), edit_first_use_second),
    "chunks": (lambda p, x: chain(p, x).repeat(2, 1).chunk(2), use_one(1)),
    "the input itself": (lambda p, x: x, around),
    "the input beside a result": (lambda p, x: (chain(p, x), x), use_one(0)),
    "only the input is used": (lambda p, x: (chain(p, x), x), use_one(1)),
    "only an intermediate is used": (with_hidden, use_one(1)),
    "a whole parameter": (lambda p, x: p.a.weight, lambda p, x: p.b(x @ p.inner(x))),
    "a detached result": (lambda p, x: (y := chain(p, x), y.detach()), use_one(0)),
    "an edited view and a side loss": (view_then_side_loss, edit_and_add_side_loss),
    "an unused output and a side loss": (
        pair_then_side_loss,
        lambda p, x: use_one(0)(p, x) + p.inner.side,
    ),
    "only what was put in a list is used": (deposit, use_deposit_only),
}


@on_ranks(2)
def test_outputs_may_alias_each_other_be_edited_or_go_unused(rank, world):
    train_each(rank, world, ALIASES)


def states(part, x):
    """The input, an intermediate, and the result. On three dimensions a Linear returns a view."""
    hidden = part.a(x)
    hidden.register_hook(lambda grad: 2 * grad)
    return x, hidden, part.b(hidden.tanh())


def all_states(part, x):
    found = part.inner(part.a(x))
    return *found, part.b(found[-1])


@on_ranks(2)
def test_returned_intermediates_get_the_gradient_of_all_their_uses(rank, world):
    def gradients(model, shape):
        *hidden, y = model(batch(rank, 0, shape))
        hooked = []
        for tensor in hidden:
            tensor.retain_grad()
            tensor.register_hook(hooked.append)
        loss = score(y) + score(hidden[1])
        asked = torch.autograd.grad(loss, hidden, retain_graph=True)
        loss.backward()
        return asked, [tensor.grad for tensor in hidden], hooked

    for shape in (4, 8), (2, 2, 8):
        twins = nested(rank, world, states, all_states)
        assert_same(gradients(twins.model, shape), gradients(twins.oracle.replica(rank), shape))
        twins.model.zero_grad()
        twins.train(lambda m, r, i, shape=shape: score(m(batch(r, i, shape))[-1]), steps=1)


@on_ranks(2)
def test_an_activation_kept_by_a_hook_gets_its_gradient(rank, world):
    def saliency(model):
        kept = []
        with model.inner.b.register_forward_hook(lambda _, __, output: kept.append(output)):
            loss = batch_loss(model, rank, 0)
        return torch.autograd.grad(loss, kept)

    for inner in chain, lambda p, x: chain(p, x).view(2, 2, 8):
        twins = nested(rank, world, inner)
        assert_same(saliency(twins.model), saliency(twins.oracle.replica(rank)))
        assert all(shard.grad is None for shard in twins.shards.values())
        twins.train(steps=1)


class SelfDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class LookupDict(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class MirroredDict(collections.OrderedDict):
    """As the outputs of Transformers are."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        super().__setattr__(key, value)


class Pair(tuple):
    def __new__(cls, value, note="note"):
        self = super().__new__(cls, (value, note))
        self.value = value
        return self


@dataclasses.dataclass
class Node:
    parent: "Node | None" = None


def node_with(value):
    node = Node()
    node.parent, node.value = node, value
    return node


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor


CONTAINERS = [
    SelfDict,
    LookupDict,
    MirroredDict,
    Pair,
    Frozen,
    node_with,
    collections.namedtuple("Named", "value"),
]


@on_ranks(2)
def test_containers_keep_their_class_and_show_the_cast_tensors(rank, world):
    policy = MixedPrecisionPolicy(BF16, FP32, output_dtype=FP32)
    for wrap in CONTAINERS:

        def inner(part, box, wrap=wrap):
            assert type(box) is type(wrap(value=None)) and box.value.dtype is BF16
            return wrap(value=chain(part, box.value))

        twins = nested(rank, world, inner, mp_policy=policy)
        x = batch(rank, 0)
        result = twins.model.inner(given := wrap(value=x))
        assert given.value is x and type(result) is type(given)
        assert_same(result.value, chain(twins.oracle.replica(rank).inner, x.to(BF16)).float())
        result.value.sum().backward()
        assert twins.shards["inner.a.weight"].grad is not None and shows_shards(twins.model)


@on_ranks(2)
def test_objects_that_hide_their_tensors_may_go_in_and_come_out(rank, world):
    def through(wrap, unwrap):
        return (
            lambda p, box: wrap(chain(p, unwrap(box))),
            lambda p, x: p.b(unwrap(p.inner(wrap(p.a(x))))),
        )

    train_each(
        rank,
        world,
        {
            "object": through(Box, lambda box: box.value),
            "namespace": through(lambda x: types.SimpleNamespace(x=x), lambda box: box.x),
            "deque": through(lambda x: collections.deque([x]), lambda box: box[0]),
            "closure": through(lambda x: lambda: x, lambda box: box()),
            "half hidden": (
                lambda p, x: (p.a(x), Box(p.b(x))),
                lambda p, x: p.b(p.inner(p.a(x))[1].value),
            ),
        },
    )


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["oldest first", "newest first"])
@on_ranks(2)
def test_two_hidden_graphs_may_have_a_backward_each(rank, world, order):
    twins = nested(
        rank, world, lambda p, x: Box(chain(p, x)), lambda p, x: p.b(p.inner(p.a(x)).value)
    )
    losses = [batch_loss(twins.model, rank, index) for index in range(2)]
    for index in order:
        losses[index].backward()
        twins.oracle.backward(batch_loss, index)
    twins.check_gradients()
    assert shows_shards(twins.model)


@on_ranks(2)
def test_a_hidden_or_second_order_graph_may_outlast_other_backwards(rank, world):
    def penalised(model, rank, index):
        x = batch(rank, index).requires_grad_()
        (slope,) = torch.autograd.grad(score(model(x)), x, create_graph=True)
        return slope.square().sum()

    boxed = lambda p, x: Box(chain(p, x)), lambda p, x: p.b(p.inner(p.a(x)).value)
    for model, loss in (boxed, batch_loss), ((chain, around), penalised):
        twins = nested(rank, world, *model)
        waiting = loss(twins.model, rank, 50)
        twins.backward()
        twins.model.state_dict()  # which reshards everything
        waiting.backward()
        twins.oracle.backward(loss, 50)
        twins.check_gradients(FP32_ROUNDING)


@on_ranks(2)
def test_a_retained_graph_may_have_several_backwards(rank, world):
    for inner, outer in (chain, around), (with_hidden, use_one(0)):
        twins = nested(rank, world, inner, outer)
        loss = batch_loss(twins.model, rank, 0)
        for retain in True, True, False:
            loss.backward(retain_graph=retain)
            twins.oracle.backward(batch_loss, 0)
            twins.check_gradients()
        assert shows_shards(twins.model)


@on_ranks(2)
def test_a_unit_may_be_evaluated_in_the_middle_of_a_step(rank, world):
    def in_forward(part, x):
        with torch.no_grad():
            before = part.inner(x)
        y = part.inner(part.a(x))
        with torch.inference_mode():
            after = part.inner(x)
        return part.b(y + before + after)

    def in_backward(part, x):
        y = part.inner(h := part.a(x))
        for tensor in h, y:
            tensor.register_hook(lambda grad: grad + part.inner(x) / 64)
        return part.b(y)

    for reshard in None, False:
        models = {"forward": (chain, in_forward), "backward": (chain, in_backward)}
        train_each(rank, world, models, reshard_after_forward=reshard)


@on_ranks(2)
def test_sparse_complex_and_integer_tensors_may_cross_a_unit(rank, world):
    def through(encode, decode):
        return (
            lambda p, x: encode(chain(p, decode(x))),
            lambda p, x: p.b(decode(p.inner(encode(p.a(x))))),
        )

    models = {
        "sparse": through(torch.Tensor.to_sparse, torch.Tensor.to_dense),
        "complex": through(lambda x: torch.fft.rfft(x).conj(), torch.fft.irfft),
        "named tuple": through(lambda x: x.sort(), lambda found: found.values + found.indices),
    }
    train_each(rank, world, models)


@on_ranks(2)
def test_ranks_may_treat_a_units_input_differently(rank, world):
    def loss(model, rank, index):
        model.inner.rank = (rank + index) % 2
        return batch_loss(model, rank, index)

    for other in (
        lambda p, x: chain(p, torch.ones_like(x)),
        lambda p, x: chain(p, x.detach()),
        lambda p, x: chain(p, x.relu_()),
        lambda p, x: x,
    ):
        for outer in around, lambda p, x: p.b(p.inner(h := p.inner(p.a(x))) + h):
            twins = nested(rank, world, lambda p, x, f=other: (f if p.rank else chain)(p, x), outer)
            twins.train(loss, steps=2)
