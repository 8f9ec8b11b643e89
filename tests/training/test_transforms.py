"""`torch.func` and forward-mode differentiation see a sharded model as they see a plain one."""

import warnings

import pytest
import torch
from oracle import BF16, FP32, FP32_ROUNDING, assert_same, batch, score
from parts import Boom, around, boom, chain, nested, shows_shards
from ranks import on_ranks
from torch import func
from torch.autograd import forward_ad, functional

import fsdpc


@pytest.fixture(autouse=True, scope="module")
def load_forward_mode():
    """Torch scripts some formulas at their first use, which is slow and warns."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dual(lambda x: x, torch.ones(1), torch.ones(1))


def dual(model, x, v):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, v))))


def energy(model):
    return lambda x: score(model(x))


def pulled_back_twice(model, x, v):
    y, pull = func.vjp(model, x)
    return pull(v.to(y.dtype))[0] + pull(y)[0]


def batched_backward(model, x, v):
    y = model(x := x.clone().requires_grad_())
    rows = torch.stack([v, 2 * v]).to(y.dtype)
    return torch.autograd.grad(y, x, rows, is_grads_batched=True, create_graph=True)[0]


# Each gives a tensor, from a model, a point and a direction.
DERIVATIVES = {
    "jvp": lambda m, x, v: torch.cat(func.jvp(m, (x,), (v,))),
    "jvp, its value": lambda m, x, v: func.jvp(m, (x,), (v,))[0],
    "jvp, its tangent": lambda m, x, v: func.jvp(m, (x,), (v,))[1],
    "jvp of jvp": lambda m, x, v: func.jvp(lambda x: func.jvp(m, (x,), (v,))[1], (x,), (v,))[1],
    "dual": lambda m, x, v: torch.cat(dual(m, x, v)),
    "dual, its value": lambda m, x, v: dual(m, x, v)[0],
    "dual, its tangent": lambda m, x, v: dual(m, x, v)[1],
    "grad": lambda m, x, v: func.grad(energy(m))(x),
    "grad, its value": lambda m, x, v: func.grad_and_value(energy(m))(x)[1],
    "grad of grad": lambda m, x, v: func.grad(lambda x: score(func.grad(energy(m))(x)))(x),
    "vjp": pulled_back_twice,
    "jacrev": lambda m, x, v: func.jacrev(m)(x),
    "jacrev in chunks": lambda m, x, v: func.jacrev(m, chunk_size=5)(x[0]),
    "jacfwd": lambda m, x, v: func.jacfwd(m)(x),
    "hessian": lambda m, x, v: func.hessian(energy(m))(x[0]),
    "vmap": lambda m, x, v: func.vmap(m)(x),
    "vmap in chunks": lambda m, x, v: func.vmap(m, chunk_size=3)(x),
    "vmap of grad": lambda m, x, v: func.vmap(func.grad(energy(m)))(x),
    "batched backward": batched_backward,
}


def value_of(name, model, rank, index):
    return DERIVATIVES[name](model, batch(rank, index), batch(rank, index + 100))


def backward_closely(twins, loss, index):
    """A weight's uses may be summed in another order than on the plain model."""
    value = loss(twins.model, twins.rank, index)
    value.backward()
    assert_same(value, twins.oracle.backward(loss, index)[twins.rank], "loss")
    twins.check_gradients(FP32_ROUNDING)
    assert shows_shards(twins.model)
    twins.model.zero_grad()
    twins.oracle.model.zero_grad()


@pytest.mark.parametrize("reshard", [None, True, False])
@on_ranks(2)
def test_a_derivative_may_be_the_first_use_and_leaves_no_gradient(rank, world, reshard):
    for name in DERIVATIVES:
        for mode in torch.no_grad, torch.enable_grad:
            if name == "batched backward" and mode is torch.no_grad:
                continue
            print(name, mode.__name__)
            twins = nested(rank, world, reshard_after_forward=reshard)
            for index in range(2):
                with mode():
                    got = value_of(name, twins.model, rank, index)
                    assert_same(got, value_of(name, twins.oracle.replica(rank), rank, index))
                assert all(shard.grad is None for shard in twins.shards.values())
                twins.train(steps=1)


@pytest.mark.parametrize("reshard", [None, True, False])
@on_ranks(2)
def test_a_loss_may_be_made_of_a_derivative(rank, world, reshard):
    for name in DERIVATIVES:
        print(name)
        twins = nested(rank, world, reshard_after_forward=reshard)
        for index in range(2):
            backward_closely(twins, lambda m, r, i, n=name: score(value_of(n, m, r, i)), index)
            twins.train(steps=1)


@on_ranks(2)
def test_a_derivative_may_be_a_target_between_a_forward_and_its_backward(rank, world):
    for name in [name for name in DERIVATIVES if name != "batched backward"]:

        def loss(model, rank, index, name=name):
            y = model(batch(rank, index))
            with torch.no_grad():
                target = value_of(name, model, rank, index)
            return score(y - target.mean())

        print(name)
        nested(rank, world).train(loss, steps=2)


@on_ranks(2)
def test_a_unit_may_transform_the_unit_below_it(rank, world):
    for name, derivative in DERIVATIVES.items():

        def outer(part, x, derivative=derivative):
            return part.b(x * derivative(part.inner, part.a(x), x).mean())

        print(name)
        backward_closely(
            nested(rank, world, chain, outer), lambda m, r, i: score(m(batch(r, i))), 0
        )


@on_ranks(2)
def test_a_policy_casts_tangents_and_batches(rank, world):
    policy = fsdpc.MixedPrecisionPolicy(BF16, FP32, output_dtype=FP32)

    def outer(part, x):
        return part.b(part.inner(part.a(x)).to(BF16))

    for name in "jvp", "dual", "grad", "vmap", "jacrev":
        twins = nested(rank, world, chain, outer, mp_policy=policy)
        got = value_of(name, twins.model, rank, 0)
        assert_same(got, value_of(name, twins.oracle.replica(rank), rank, 0), name)
        twins.train(steps=1)


@on_ranks(2)
def test_transformed_units_may_take_and_return_containers_and_views(rank, world):
    def inner(part, given):
        y = chain(part, given["x"])
        return {"y": y.unsqueeze(0), "x": given["x"], "bias": part.b.bias}

    def outer(part, x):
        found = part.inner({"x": part.a(x)})
        return part.b(found["y"][0] + found["x"] + found["bias"])

    for name in DERIVATIVES:
        print(name)
        twins = nested(rank, world, inner, outer)
        backward_closely(twins, lambda m, r, i, n=name: score(value_of(n, m, r, i)), 0)


@on_ranks(2)
def test_training_goes_on_after_an_error_inside_a_transform(rank, world):
    for name in "jvp", "dual", "grad", "vmap":
        twins = nested(rank, world, chain, around)
        with twins.model.inner.b.register_forward_hook(boom), pytest.raises(Boom):
            value_of(name, twins.model, rank, 0)
        twins.train(steps=1)


@on_ranks(2)
def test_autograds_functional_derivatives_work_too(rank, world):
    twins, x = nested(rank, world), batch(rank, 0)
    for derivative in (
        lambda m: functional.jacobian(m, x, vectorize=True),
        lambda m: functional.jacobian(m, x, vectorize=True, strategy="forward-mode"),
        lambda m: functional.hvp(energy(m), x, x),
    ):
        assert_same(derivative(twins.model), derivative(twins.oracle.replica(rank)))
        twins.train(steps=1)


@on_ranks(2)
def test_a_derivative_by_the_parameters_is_refused_with_a_remedy_that_works(rank, world):
    def slopes(model):
        weights = {name: p.detach() for name, p in model.named_parameters()}
        return func.grad(lambda w: score(func.functional_call(model, w, batch(rank, 0))))(weights)

    twins = nested(rank, world)
    with pytest.raises(RuntimeError, match=r"a\.weight.*functional_call inside fsdpc\.gathered"):
        slopes(twins.model)
    with fsdpc.gathered(twins.model):
        assert_same(slopes(twins.model), slopes(twins.oracle.replica(rank)))
    twins.train(steps=1)


@on_ranks(2)
def test_a_trace_is_refused_with_a_remedy_that_works(rank, world):
    twins = nested(rank, world)
    x, v = batch(rank, 0), batch(rank, 1)
    with pytest.raises(RuntimeError, match=r"Part is sharded.*linearize.*fsdpc\.gathered"):
        func.linearize(twins.model, x)
    warnings.filterwarnings("ignore", "Attempted to insert a get_attr")  # also for a plain model
    with fsdpc.gathered(twins.model):
        got = func.linearize(twins.model, x)[1](v)
    assert_same(got, func.jvp(twins.oracle.replica(rank), (x,), (v,))[1], "tangent", FP32_ROUNDING)
    twins.train(steps=1)
