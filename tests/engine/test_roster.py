"""The loops in C that handle torch's own objects: what they keep alive, and what they refuse."""

import contextlib
import gc
import itertools
import sys
import weakref

import pytest
import torch
from parts import Boom
from ranks import on_ranks
from torch import nn

from fsdpc import _C, fully_shard, gathered


@on_ranks(1)
def test_steps_leave_reference_counts_alone(rank, world):
    model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4)), reshard_after_forward=True)
    seen = []
    hook = model[0].register_forward_hook(lambda layer, *_: seen.extend(layer.parameters()))
    model[0].bias.register_post_accumulate_grad_hook(lambda _: None)

    def step():
        for _ in range(2):  # the second adds to the first one's gradients
            model(torch.ones(3, 4))[0].sum().backward()
        model.zero_grad()
        gc.collect()

    step()
    hook.remove()
    for shard in model.parameters():
        seen += shard, shard._local_tensor, shard._spec
    step()
    before = [*map(sys.getrefcount, seen)]
    step()
    assert [*map(sys.getrefcount, seen)] == before


@on_ranks(1)
def test_a_model_that_a_shards_attribute_refers_to_is_collected(rank, world):
    model = fully_shard(nn.GRU(4, 4))
    model.weight_hh_l0.owner = model
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


class Refusing(nn.Linear):
    """Raises once, at the assignment of its bias that `countdown` names."""

    countdown = 0

    def __setattr__(self, name, value):
        if name == "bias":
            self.countdown -= 1
            if self.countdown == 0:
                raise Boom
        super().__setattr__(name, value)


@pytest.mark.parametrize("countdown", [1, 2], ids=["gathering", "resharding"])
@on_ranks(1)
def test_a_module_that_refuses_a_parameter_stays_usable(rank, world, countdown):
    model = fully_shard(Refusing(4, 4))
    model.countdown = countdown
    with pytest.raises(Boom):
        model.unshard()
        model.reshard()
    model(torch.ones(4)).sum().backward()
    assert model.weight.grad.to_local().tolist() == [[1.0] * 4] * 4


@on_ranks(1)
def test_shards_can_be_replaced_after_a_module_has_refused_a_whole_copy(rank, world):
    model = fully_shard(Refusing(4, 4))
    model.countdown = 1
    with pytest.raises(Boom), gathered(model):
        pass
    model.load_state_dict(
        {k: torch.zeros_like(v) for k, v in model.state_dict().items()}, assign=True
    )
    assert not model(torch.ones(4)).any()


@on_ranks(1)
def test_an_interrupt_anywhere_in_a_gather_thaws_nothing(rank, world):
    class Interrupt(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt
            return function(*args, **kwargs or {})

    model, mode = fully_shard(nn.Linear(2, 2)), Interrupt()
    for moment in itertools.count(1):
        model.requires_grad_(True).unshard()
        model.reshard()
        model.requires_grad_(False)
        mode.left = moment
        with contextlib.suppress(KeyboardInterrupt), mode:
            model.unshard()
        model.reshard()
        assert not any(param.requires_grad for param in model.parameters())
        if mode.left > 0:
            break
    assert moment > 4


@pytest.mark.parametrize("lazy", [torch._neg_view, torch.conj], ids=["negated", "conjugated"])
@on_ranks(2)
def test_a_lazy_gradient_is_reduced_by_its_values(rank, world, lazy):
    def forward():
        model.weight.grad = lazy(torch.full((2, 2), (rank + 1) * (2 + 4j)))
        return model.bias.real.sum()

    model = nn.Linear(2, 2, dtype=torch.complex64)
    model.forward = forward
    fully_shard(model)().backward()
    assert torch.equal(model.weight.grad.to_local(), lazy(torch.full((1, 2), 3 + 6j)))


def test_a_roster_refuses_what_does_not_fit_it():
    table = {"weight": torch.ones(1)}
    shards = (table["weight"],)
    for places in ((table, "weight", None, 1),), ((table, "weight"),), (None,):
        with pytest.raises(TypeError):
            _C.Roster(shards, places)
    roster = _C.Roster(shards, ((table, "weight", None, 0),))
    for error, call in [
        (IndexError, lambda: roster.give_way([])),
        (IndexError, lambda: roster.ready([torch.ones(1)], [])),
        (AttributeError, lambda: roster.take_gradients([object()])),
        (TypeError, lambda: roster.come_back(shards, [True])),
        (TypeError, lambda: roster.deliver([(1, None)])),
        (ValueError, lambda: roster.deliver([(0, "no capsule")])),
        (TypeError, lambda: roster.is_as_planned(None)),
    ]:
        with pytest.raises(error):
            call()
    assert roster.is_in_place()
    table.clear()
    assert not roster.is_in_place()
