"""Torch's own Adam and AdamW, which fsdpc lets step the local tensors of its shards."""

import contextlib
import importlib
import inspect
from unittest import mock

import pytest
import torch
from optimized import local, mesh_of, plain, sharded, spread_like
from oracle import assert_same
from ranks import on_ranks
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils._python_dispatch import TorchDispatchMode

SHAPES = [(13, 7), (301,), (1, 5)]


def through_dtensor():
    module = importlib.import_module("torch.optim.adam")
    return mock.patch.object(module, "adam", inspect.unwrap(module.adam))


class Watcher(TorchDispatchMode):
    saw_dtensors = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.saw_dtensors |= DTensor in types
        return operator(*args, **(kwargs or {}))


def alike(param):
    return spread_like(param, torch.randn(param.shape, dtype=param.dtype))


def replicated(param):
    return DTensor.from_local(torch.randn(param.shape), param.device_mesh, [Replicate()])


def partial(param):
    return DTensor.from_local(torch.randn(param.shape), param.device_mesh, [Partial()])


def trained(make_params, gradient, options):
    torch.manual_seed(0)
    params = make_params()
    optimizer = torch.optim.AdamW(params, **options)
    for step in range(3):
        for i, param in enumerate(params):
            param.grad = None if i == step else gradient(param)
        optimizer.step()
    return [t for param in params for t in (param.detach(), *optimizer.state[param].values())]


def assert_as_through_dtensor(make_params, gradient=alike, **options):
    results = []
    for context in contextlib.nullcontext, through_dtensor:
        sharded()  # so that the wrapper is in place
        with context():
            results.append(trained(make_params, gradient, options))
    for got, want in zip(*results, strict=True):
        assert getattr(got, "placements", None) == getattr(want, "placements", None)
        assert_same(local(got), local(want))


@pytest.mark.parametrize(
    "options",
    [
        {"foreach": False},
        {"foreach": True, "amsgrad": True},
        {"fused": True, "maximize": True},
        {"fused": True, "amsgrad": True, "lr": torch.tensor(0.1)},
    ],
    ids=lambda options: "-".join(options),
)
@on_ranks(2)
def test_the_step_gives_the_bits_of_dtensors_dispatch(rank, world, options):
    assert_as_through_dtensor(lambda: sharded(shapes=SHAPES), **options)


@on_ranks(2)
def test_complex_parameters_and_replicas_do_too(rank, world):
    assert_as_through_dtensor(lambda: sharded(torch.complex64, shapes=[(4, 3), (6,)]))
    assert_as_through_dtensor(lambda: sharded(shapes=SHAPES, mesh=mesh_of(2, 1, names=("a", "b"))))


@pytest.mark.parametrize("gradient", [replicated, partial])
@on_ranks(2)
def test_a_gradient_with_another_sharding_is_left_to_dtensor(rank, world, gradient):
    assert_as_through_dtensor(lambda: sharded(shapes=[(4, 4), (6,)]), gradient, foreach=False)


@on_ranks(2)
def test_a_group_with_a_plain_parameter_is_left_to_dtensor(rank, world):
    assert_as_through_dtensor(lambda: [*sharded(shapes=SHAPES), plain(3)], foreach=False)


@on_ranks(2)
def test_only_fsdpcs_shards_bypass_dtensor(rank, world):
    ours, theirs = sharded(shapes=SHAPES), sharded(shard=fsdp.fully_shard, shapes=SHAPES)
    for params in ours, theirs:
        optimizer = torch.optim.AdamW(params, fused=True)
        for param in params:
            param.grad = alike(param)
        optimizer.step()
        with Watcher() as watcher:
            optimizer.step()
        assert watcher.saw_dtensors == (params is theirs)


@on_ranks(2)
def test_autograd_notices_a_step_of_a_shard_that_it_has_saved(rank, world):
    (param,) = sharded(shapes=[(4, 4)])
    penalty = param.square().sum()
    param.grad = alike(param)
    torch.optim.AdamW([param], foreach=False).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()
