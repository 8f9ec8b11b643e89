"""Whatever happens between two steps, the next one computes with the present shards."""

import copy
import io

import pytest
import torch
from oracle import (
    BF16,
    FP32_ROUNDING,
    Descent,
    Twins,
    assert_same,
    assert_shard_of,
    batch,
    batch_loss,
    score,
)
from parts import Boom, Part, around, boom, chain, nested, shows_shards
from ranks import on_ranks
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from fsdpc import _compat, fully_shard


@torch.no_grad()
def assert_computes_like(model, plain, rank, tolerance=0.0):
    assert_same(model(batch(rank, 99)), plain(batch(rank, 99)), "output", tolerance)


def halve_by_assigning(module):
    module.load_state_dict({k: v / 2 for k, v in module.state_dict().items()}, assign=True)


def halve_by_new_parameters(module):
    for layer in module.modules():
        for name, param in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(param.detach() / 2))


WRITES = [
    lambda m: [p.mul_(0.5) for p in m.parameters()],
    lambda m: [p.data.mul_(0.5) for p in m.parameters()],
    lambda m: [v.mul_(0.5) for v in m.state_dict().values()],
    lambda m: torch._foreach_mul_(list(m.parameters()), 0.5),
    lambda m: m.load_state_dict({k: v / 2 for k, v in m.state_dict().items()}),
    lambda m: m.half().float(),
    halve_by_assigning,
    halve_by_new_parameters,
]


@on_ranks(2)
def test_any_write_to_the_shards_reaches_the_next_forward(rank, world):
    for index, write in enumerate(WRITES):
        print(index)
        twins = nested(rank, world)
        for _ in range(2):
            twins.backward()
            twins.step()
            assert_computes_like(twins.model, twins.oracle.model, rank)
            with torch.no_grad():
                write(twins.model), write(twins.oracle.model)
            twins.shards = dict(twins.model.named_parameters())
        twins.train(steps=1)


@pytest.mark.parametrize("ema", [False, True], ids=["mean", "ema"])
@on_ranks(2)
def test_an_average_of_weights_is_seen_by_its_next_forward(rank, world, ema):
    twins = nested(rank, world)
    models = twins.model, twins.oracle.model
    options = {"multi_avg_fn": get_ema_multi_avg_fn(0.75)} if ema else {}
    averages = [AveragedModel(model, **options) for model in models]
    for _ in range(3):
        twins.train(steps=1)
        for average, model in zip(averages, models, strict=True):
            average.update_parameters(model)
        assert_computes_like(*averages, rank, FP32_ROUNDING)


@on_ranks(2)
def test_a_frozen_teacher_may_be_updated_inside_forward(rank, world):
    def forward(part, x):
        y = part.student(x)
        for follower, leader in zip(*(m.parameters() for m in part.pair()), strict=True):
            follower.data.copy_(leader.data)
        return y - part.teacher(x) / 2

    class Distiller(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = Part(chain), Part(chain).requires_grad_(False)

        def pair(self):
            return self.teacher, self.student

    Distiller.forward = forward
    twins = Twins(Distiller, rank, world).shard("student", "teacher", "")
    for _ in range(3):
        twins.oracle.model.teacher.load_state_dict(twins.oracle.model.student.state_dict())
        twins.train(steps=1)


@on_ranks(2)
def test_an_optimizer_that_holds_replaced_parameters_says_so(rank, world):
    def before_sharding(model):
        return list(model.parameters()), fully_shard(model)

    def after_a_plain_step(model):
        batch_loss(model, rank, 0).backward()
        return before_sharding(model)

    def before_assigning(model):
        batch_loss(fully_shard(model), rank, 0).backward()
        return list(model.parameters()), halve_by_assigning(model)

    for mistake in before_sharding, after_a_plain_step, before_assigning:
        for set_to_none in True, False:
            model = Part(chain)
            optimizer = Descent(mistake(model)[0])
            optimizer.zero_grad(set_to_none)
            batch_loss(model, rank, 0).backward()
            with pytest.raises(RuntimeError, match=r"no longer the model's a\.weight"):
                optimizer.step()


@on_ranks(2)
def test_an_optimizer_may_hold_unused_parameters_and_be_older_than_a_cast(rank, world):
    twins = nested(rank, world, outer=chain)
    for model in twins.model, twins.oracle.model:
        model.half().float()
    twins.train(steps=2)


def interrupt(*_):
    raise KeyboardInterrupt


@on_ranks(2)
def test_training_goes_on_after_ctrl_c_in_forward(rank, world):
    def cast(model):
        model.half().float()

    for interrupted in "", "inner":
        for meanwhile in nn.Module.zero_grad, nn.Module.state_dict, cast, halve_by_assigning:
            print(interrupted, meanwhile)
            twins = nested(rank, world)
            twins.train(steps=1)
            layer = twins.model.inner.a
            with layer.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
                batch_loss(twins.model.get_submodule(interrupted), rank, 99)
            meanwhile(twins.model), meanwhile(twins.oracle.model)
            if meanwhile is halve_by_assigning:
                twins.shards = dict(twins.model.named_parameters())
            twins.train(steps=2)
            assert shows_shards(twins.model)


@on_ranks(2)
def test_zero_grad_is_enough_after_an_error_at_any_point(rank, world):
    def fails_at(count):
        calls = iter(range(1000))
        return lambda *_: boom() if next(calls) == count else None

    def watched(part, x):
        part.check()
        y = chain(part, x)
        if y.requires_grad:
            x.register_hook(part.check), y.register_hook(part.check)
        return y

    for reentrant, points in (None, 3), (False, 4), (True, 4):

        def outer(part, x, reentrant=reentrant):
            if reentrant is None:
                return around(part, x)
            return part.b(checkpoint(part.inner, part.a(x), use_reentrant=reentrant))

        twins = nested(rank, world, watched, outer)
        for model in twins.oracle.replicas:
            model.inner.check = fails_at(None)
        for count in range(points):
            twins.model.inner.check = fails_at(count)
            with pytest.raises(Boom):
                batch_loss(twins.model, rank, 99).backward()
            twins.model.zero_grad()
            twins.train(steps=1)
            assert shows_shards(twins.model)


@on_ranks(2)
def test_a_layer_may_be_called_and_trained_after_unshard(rank, world):
    def through_a_layer(model, rank, index):
        return score(model.inner.a(batch(rank, index)))

    twins = nested(rank, world)
    for evaluated in False, True:
        if evaluated:
            assert_computes_like(twins.model, twins.oracle.model, rank)
        twins.model.unshard(), twins.model.inner.unshard()
        assert_computes_like(twins.model.b, twins.oracle.model.b, rank)
        assert not shows_shards(twins.model.b)
        twins.train(through_a_layer, steps=1)
        twins.model.reshard()
        assert shows_shards(twins.model)


@on_ranks(2)
def test_freezing_and_thawing_may_come_at_any_point(rank, world):
    def toggle(name):
        for model in twins.model, twins.oracle.model:
            for param in model.get_submodule(name).parameters():
                param.requires_grad = not param.requires_grad

    for reshard in None, False:
        twins = nested(rank, world, reshard_after_forward=reshard)
        for name in "inner", "inner", "a", "inner.b", "a", "inner.b":
            toggle(name)
            twins.set_sync(False)
            twins.backward()
            toggle("b")  # while it has unsynced gradients
            twins.set_sync(True)
            twins.backward()
            twins.step()
            assert_computes_like(twins.model, twins.oracle.model, rank)
            toggle("b")


@pytest.mark.skipif(not _compat.CAN_GUARD, reason="this torch cannot guard freed storage")
@on_ranks(2)
def test_a_stale_reference_never_reads_another_units_weights(rank, world):
    uses = [torch.sum, torch.clone, lambda t: t @ t, lambda t: t[1, 1].item(), torch.Tensor.zero_]
    uses += [torch.Tensor.tolist, repr, copy.deepcopy, lambda t: torch.save(t, io.BytesIO())]
    uses += [lambda t: t.detach().cpu().numpy(), lambda t: torch.from_dlpack(t.detach()).sum()]
    kept = []

    def keep(part, x):
        weight = part.a.weight
        kept[:] = weight, weight.detach(), weight.data.t(), weight[2:4, 2:4]
        return chain(part, x)

    @torch.no_grad()
    def check(*_):
        for tensor in kept:
            for use in uses:
                print(use)
                with pytest.raises(RuntimeError):
                    use(tensor)
        with pytest.raises(RuntimeError, match="parameter of 0 was used after it was resharded"):
            kept[0].sum()

    model = nn.Sequential(Part(keep), Part(chain))
    for module in (*model, model):
        fully_shard(module)
    model[1].b.register_forward_hook(check)  # its weights now lie in the same memory
    batch_loss(model, rank, 0).backward()
    check()


@on_ranks(3)
def test_torch_save_takes_empty_shards_of_mixed_dtypes(rank, world):
    def build():
        layers = nn.Linear(8, 1), nn.Linear(1, 2, dtype=BF16), nn.Linear(2, 1).double()
        model = nn.Sequential(*layers)
        model.count = nn.Parameter(torch.tensor([2**62 + 1]), requires_grad=False)
        model.nothing = nn.Parameter(torch.ones(0, 3, dtype=torch.complex64))
        return model

    twins = Twins(build, rank, world).shard("")
    other, file = fully_shard(build()), io.BytesIO()
    torch.save(twins.model.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file))
    for name, want in twins.oracle.model.named_parameters():
        assert_shard_of(other.get_parameter(name), want, name)
    other.unshard()
    assert_same(dict(other.named_parameters()), dict(twins.oracle.model.named_parameters()))
