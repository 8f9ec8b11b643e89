"""What a unit's step remembers, and for how long."""

import gc
import weakref

import pytest
import torch
from ranks import on_ranks
from scripts import Assembly
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdpc import fully_shard, report


def layer():
    return nn.Linear(4, 4)


def ones(**options):
    return torch.ones(2, 4, **options)


@on_ranks(2)
def test_a_dropped_forward_takes_no_part_in_another_models_backward(rank, world):
    trained = fully_shard(layer())
    other = Assembly(lambda m, x: (x, m.inner(x)), inner=layer())
    fully_shard(other, reshard_after_forward=True)
    loss = trained(ones(requires_grad=True)).sum()
    other(ones(requires_grad=True) * 2)
    loss.backward()
    assert report(other).units[0].gathers == 1


@on_ranks(1)
def test_an_input_that_is_a_leaf_loses_its_mark_with_the_graph(rank, world):
    model, x = fully_shard(layer()), ones(requires_grad=True)
    model(x).sum().backward()
    gc.collect()
    assert not x._backward_hooks


@on_ranks(2)
def test_a_list_that_has_lost_a_module_is_resharded_after_the_others(rank, world):
    model = nn.Sequential(layer(), nn.Dropout(0.0), layer())
    fully_shard([model[0], model[1]])
    fully_shard(model)
    del model[1]
    gc.collect()
    loss = model(ones()).sum()
    assert not model[0]._fsdpc_unit.has_copy
    loss.backward()
    assert model[0].weight.grad is not None


@on_ranks(2)
def test_a_parent_may_call_a_list_again_whose_gather_has_failed(rank, world):
    def forward(m, x):
        shard, m.a.weight = m.a.weight, nn.Parameter(torch.ones(4, 4))
        with pytest.raises(RuntimeError, match="was replaced"):
            m.a(x)
        m.a.weight = shard
        return m.b(m.a(x))

    model = Assembly(forward, a=layer(), b=layer())
    fully_shard([model.a, model.b])
    fully_shard(model)(ones()).sum().backward()
    assert model.b.bias.grad.full_tensor().tolist() == [2.0] * 4


@on_ranks(1)
def test_a_unit_that_is_no_longer_to_be_prefetched_is_let_go(rank, world):
    first, second = fully_shard(layer()), fully_shard(layer())
    first.set_modules_to_forward_prefetch([second])
    second(first(ones())).sum().backward()
    first.set_modules_to_forward_prefetch([])
    alive = weakref.ref(second._fsdpc_unit)
    del second
    gc.collect()
    assert alive() is None


def twice(m, x):
    return m.b(m.a(m.b(m.a(x))))


def recomputed(m, x):
    return checkpoint(lambda h: m.b(m.a(h)), x, use_reentrant=True)


@pytest.mark.parametrize("forward", [twice, recomputed])
@on_ranks(2)
def test_a_hook_runs_once_in_each_backward_of_a_retained_graph(rank, world, forward):
    model, seen = Assembly(forward, first=layer(), a=layer(), b=layer()), []
    fully_shard([model.a, model.b])
    fully_shard(model)
    model.a.weight.register_post_accumulate_grad_hook(seen.append)
    model.b.weight.register_post_accumulate_grad_hook(seen.append)
    loss = model(ones(requires_grad=True)).sum()
    for count in 2, 4:
        loss.backward(retain_graph=True)
        assert len(seen) == count


@pytest.mark.slow
@on_ranks(1)
def test_a_compiled_function_may_be_the_first_to_unshard(rank, world):
    model = fully_shard(layer())

    @torch.compile(backend="eager")
    def double_the_bias():
        model.unshard()
        return model.bias * 2

    with torch.no_grad():
        doubled = double_the_bias()
    model.reshard()
    assert torch.equal(doubled, 2 * model.bias.full_tensor())
