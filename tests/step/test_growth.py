"""Ten times the units is ten times the work, however they are arranged. Calls are counted."""

import sys

import pytest
import torch
from oracle import Descent
from ranks import on_ranks
from torch import nn

import fsdpc


def count_calls(action):
    """Those of torch count too, since fsdpc could ask it to walk the whole model for each unit."""
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


def layers(count):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))


def under_a_root(count):
    model = layers(count)
    return model, [*model, model]


def without_a_root(count):
    model = layers(count)
    return model, [*model]


def two_units_that_share_everything(count):
    model = nn.Sequential(layers(count), layers(count))
    for first, second in zip(*model, strict=True):
        second.weight, second.bias = first.weight, first.bias
    return model, [*model, model]


def work_by_phase(model, units):
    def backward():
        model(torch.ones(2)).sum().backward()

    def for_each_layer(action):
        return lambda: [action(m) for m in model.modules() if isinstance(m, nn.Linear)]

    def backward_without_sync():
        for unit in units[-1:] if units[-1] is model else units:
            unit.set_requires_gradient_sync(False)
        backward()

    def gather():
        with fsdpc.gathered(model):
            pass

    step_each = for_each_layer(lambda m: Descent(m.parameters()).step())
    phases = {
        "sharding": lambda: [*map(fsdpc.fully_shard, units)],
        "the first backward": backward,
        "the second": backward,
        "clipping each": for_each_layer(lambda m: fsdpc.clip_grad_norm_(m.parameters(), 0.01)),
        "stepping each": step_each,
        "a forward alone": lambda: model(torch.ones(2)),
        "writing to each": for_each_layer(lambda m: m.weight.data.mul_(0.5)),
        "zeroing each": for_each_layer(lambda m: m.zero_grad()),
        "a backward without sync": backward_without_sync,
        "stepping each after that": step_each,
        "the state of each": for_each_layer(lambda m: m.state_dict()),
        "gathered": gather,
    }
    return {name: count_calls(action) for name, action in phases.items()}


@pytest.mark.parametrize("build", [under_a_root, without_a_root, two_units_that_share_everything])
@on_ranks(1)
def test_no_phase_costs_the_square_of_the_units(rank, world, build):
    """A square that is small beside the rest still shows in how the cost of one more unit grows."""
    work_by_phase(*build(2))  # imports and caches
    few, some, many = (work_by_phase(*build(count)) for count in (4, 12, 60))
    slopes = {key: ((some[key] - few[key]) / 8, (many[key] - some[key]) / 48) for key in few}
    assert {key: pair for key, pair in slopes.items() if pair[1] > 1.1 * pair[0] + 2} == {}
