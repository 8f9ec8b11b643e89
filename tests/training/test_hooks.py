"""Forwards and backwards that are harder to follow than one tensor in and one tensor out."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from oracle import BF16, FP32_ROUNDING, Twins, assert_same, batch, batch_loss, score
from parts import Boom, Box, Part, around, boom, chain, lists_shards, nested, shows_shards
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdpc import MixedPrecisionPolicy, fully_shard


@dataclasses.dataclass
class State:
    hidden: torch.Tensor


def edit_view(part, x):
    y = part.inner(part.a(x))
    y += 1
    return part.b(y)


def reuse_edited_input(part, x):
    h = part.a(x)
    return part.b(part.inner(h) + h)


def reuse_base_of_edited_input(part, x):
    h = part.a(x)
    return part.b(part.inner(h[1:]).sum() + h)


def keep_side_loss(part, x):
    y = part.a(x)
    part.side = score(part.b(y))
    return y


def append(part, items):
    items.append(chain(part, items[0]))


def read_appended(part, x):
    items = [first := part.a(x)]
    part.inner(items)
    assert items[0] is first
    return part.b(items[1])


def update(part, state):
    state["state"].hidden = state["new"] = chain(part, state["state"].hidden)


def read_updated(part, x):
    state = {"state": (inner := State(part.a(x)))}
    part.inner(state=state)
    assert state["state"] is inner
    return part.b(inner.hidden + state["new"])


def same_twice(part, q, k):
    assert q is k
    return chain(part, q)


def recomputed(reentrant):
    return lambda p, x: p.b(
        checkpoint(lambda h: p.inner(h).tanh(), p.a(x), use_reentrant=reentrant)
    )


MODELS = {
    "output view edited in place": (lambda p, x: chain(p, x).view(4, 8), edit_view),
    "input edited in place": (lambda p, x: chain(p, x.relu_()), reuse_edited_input),
    "input view edited in place": (lambda p, x: chain(p, x.relu_()), reuse_base_of_edited_input),
    "parameter view as output": (lambda p, x: p.a.weight[:4], around),
    "side loss": (keep_side_loss, lambda p, x: around(p, x) + p.inner.side),
    "plain object": (lambda p, x: Box(chain(p, x)), lambda p, x: p.b(p.inner(p.a(x)).value)),
    "list changed in place": (append, read_appended),
    "dict and dataclass changed in place": (update, read_updated),
    "one tensor passed twice": (same_twice, lambda p, x: p.b(p.inner(h := p.a(x), k=h))),
    "called twice": (chain, lambda p, x: p.b(p.inner(p.a(p.inner(x))))),
    "never called": (chain, chain),
    "calls itself": (lambda p, x, n=2: chain(p, p(x, n - 1) if n else x), around),
    "checkpoint": (chain, recomputed(False)),
    "reentrant checkpoint": (chain, recomputed(True)),
    "checkpoint inside": (lambda p, x: checkpoint(chain, p, x, use_reentrant=False), around),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("reshard", [None, True, False])
@on_ranks(2)
def test_unusual_models_train_exactly_and_end_resharded(rank, world, name, reshard):
    twins = nested(rank, world, *MODELS[name], reshard_after_forward=reshard)
    for _ in range(2):
        twins.backward()
        assert shows_shards(twins.model)
        twins.step()


def penalised(model, rank, index):
    x = batch(rank, index).requires_grad_()
    loss = score(model(x))
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + slope.square().sum() + batch_loss(model, rank, index + 50)


def boxed(model, rank, index):
    return score(model(batch(rank, index)).value)


def with_evaluation_before_backward(model, rank, index):
    loss = batch_loss(model, rank, index)
    with torch.no_grad():
        model(batch(rank, 99))
    return loss


@pytest.mark.parametrize(
    "outer, loss",
    [
        (around, penalised),
        (around, with_evaluation_before_backward),
        (around, lambda m, r, i: batch_loss(m, r, i) + batch_loss(m, r, i + 50)),
        (lambda p, x: Box(chain(p, x)), boxed),
    ],
)
@on_ranks(2)
def test_unusual_losses_train_exactly(rank, world, outer, loss):
    twins = nested(rank, world, outer=outer)
    twins.train(loss, steps=2)
    assert shows_shards(twins.model)


@on_ranks(2)
def test_backwards_may_trail_their_forwards(rank, world):
    twins = nested(rank, world)
    for loss in [batch_loss(twins.model, rank, index) for index in range(2)]:
        loss.backward()
    for index in range(2):
        twins.oracle.backward(batch_loss, index)
    twins.check_gradients()


@on_ranks(2)
def test_two_outputs_may_have_a_backward_each(rank, world):
    twins = Twins(lambda: Part(lambda p, x: (p.a(x), p.b(x))), rank, world).shard("")
    for output in twins.model(batch(rank, 0)):
        score(output).backward()
    twins.oracle.backward(lambda m, r, i: sum(map(score, m(batch(r, i)))), 0)
    twins.check_gradients()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reshard", [None, False])
@on_ranks(2)
def test_evaluation_leaves_the_shards_and_the_roots_layers_callable(rank, world, mode, reshard):
    twins = nested(rank, world, reshard_after_forward=reshard)
    x = batch(rank, 99)
    for _ in range(2):
        plain = twins.oracle.replica(rank)
        with mode():
            assert_same(twins.model(x), plain(x))
            assert lists_shards(twins.model)
            assert_same(twins.model.b(x), plain.b(x))
            assert lists_shards(twins.model)
        twins.train(steps=1)


@on_ranks(2)
def test_a_forward_without_backward_leaves_nothing_stale(rank, world):
    twins = nested(rank, world)
    batch_loss(twins.model, rank, 99)
    for param in (*twins.shards.values(), *twins.oracle.model.parameters()):
        param.data.mul_(2)
    twins.train(steps=1)


@on_ranks(2)
def test_zero_grad_and_freezing_reach_the_shards_of_a_gathered_root(rank, world):
    twins = nested(rank, world)
    twins.backward()
    batch_loss(twins.model, rank, 99)
    for model in (twins.model, twins.oracle.model):
        model.zero_grad()
        model.a.requires_grad_(False)
    twins.train(steps=1)
    assert not twins.shards["a.weight"].requires_grad


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks(2)
def test_zero_grad_is_enough_after_an_exception(rank, world, phase):
    twins = nested(rank, world)
    layer = twins.model.inner.a
    register = {
        "forward": layer.register_forward_hook,
        "backward": layer.register_full_backward_hook,
    }
    with register[phase](boom), pytest.raises(Boom):
        batch_loss(twins.model, rank, 99).backward()
    assert lists_shards(twins.model) and shows_shards(twins.model.inner)
    twins.model.zero_grad()
    twins.train(steps=2)


@on_ranks(2)
def test_reset_iter_state_drops_unsynced_gradients_and_an_interrupted_forward(rank, world):
    def interrupt(*_):
        raise KeyboardInterrupt

    twins = nested(rank, world)
    twins.model.set_requires_gradient_sync(False)
    batch_loss(twins.model, rank, 98).backward()
    with twins.model.inner.a.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        batch_loss(twins.model, rank, 99)
    with pytest.raises(RuntimeError, match="root module, not on inner"):
        twins.model.inner.reset_iter_state()
    twins.model.reset_iter_state()
    assert shows_shards(twins.model)
    twins.model.set_requires_gradient_sync(True)
    twins.train(steps=1)


@on_ranks(2)
def test_a_unit_added_after_the_root_was_sharded_is_not_a_second_root(rank, world):
    model = fully_shard(Part(around))
    model.inner = fully_shard(Part(chain))
    batch_loss(model, rank, 0)
    assert shows_shards(model.inner) and not shows_shards(model)


@on_ranks(2)
def test_hooks_on_shards_run_after_each_reduction(rank, world):
    twins, seen = nested(rank, world), []
    weight = twins.shards["inner.a.weight"]
    weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.to_local().clone()))
    twins.backward()
    assert len(seen) == 1 and torch.equal(seen[0], weight.grad.to_local())


@on_ranks(3)
def test_scalar_complex_integer_and_strided_parameters(rank, world):
    def forward(part, x):
        spectrum = torch.fft.rfft(chain(part, x)) * part.filter.conj()
        return torch.fft.irfft(spectrum)[:, part.order] * part.scale

    torch.manual_seed(0)
    plain = Part(forward)
    plain.a.weight = nn.Parameter(torch.randn(8, 8).t())
    plain.scale = nn.Parameter(torch.tensor(0.3))
    plain.filter = nn.Parameter(torch.randn(5, dtype=torch.complex64))
    plain.order = nn.Parameter(torch.randperm(8), requires_grad=False)
    model = fully_shard(copy.deepcopy(plain))
    batch_loss(model, rank, 0).backward()
    (sum(batch_loss(plain, r, 0) for r in range(world)) / world).backward()
    for got, want in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(
            got.grad if got.grad is None else got.grad.full_tensor(), want.grad, "", FP32_ROUNDING
        )
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.01).item() for m in (model, plain)]
    assert norms[0] == pytest.approx(norms[1], rel=FP32_ROUNDING)


@on_ranks(2)
def test_a_recurrent_layer_sees_its_gathered_weights(rank, world):
    twins = Twins(lambda: nn.GRU(8, 8), rank, world).shard("")
    twins.train(lambda m, r, i: score(m(batch(r, i))[0]), steps=2)


@pytest.mark.backends("shm", "c10d")  # an array cannot share a card's memory
@on_ranks(2)
def test_an_array_of_a_gathered_weight_keeps_its_values(rank, world):
    arrays = []

    def peek(part, x):
        arrays.append((part.a.weight.detach().numpy(), part.a.weight.detach().clone()))
        return chain(part, x)

    nested(rank, world, peek).train(steps=2)
    assert all((array == values.numpy()).all() for array, values in arrays)


@on_ranks(2)
def test_a_side_loss_may_be_the_only_loss(rank, world):
    def side_loss(model, rank, index):
        model(batch(rank, index))
        return model.inner.side

    nested(rank, world, keep_side_loss).train(side_loss, steps=2)


@on_ranks(2)
def test_a_model_that_keeps_an_output_is_still_freed(rank, world):
    twins = nested(rank, world, keep_side_loss, mp_policy=MixedPrecisionPolicy(BF16))
    twins.backward()
    references = [weakref.ref(twins.model.inner), weakref.ref(twins.model._fsdpc_unit)]
    del twins
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
