"""fsdpc.optim.AdamW on shards, against torch's AdamW on whole parameters."""

import copy
import functools
import math
import weakref

import backends
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp
from optimized import (
    Pair,
    assert_part_of,
    local,
    mesh_of,
    plain,
    sharded,
    spread_like,
    two_dimensional_mix,
)
from oracle import BF16, FP16, FP32, FP64, batch
from ranks import on_ranks, run_ranks
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing._internal.two_tensor import TwoTensor

import fsdpc
from fsdpc.optim import AdamW

on_devices = pytest.mark.backends("shm", "double-nccl", "cuda")


@pytest.fixture(autouse=True)
def same_values_on_every_rank():
    torch.manual_seed(0)


def rounding(dtype):
    """A few roundings of values around 1."""
    return dict.fromkeys(("rtol", "atol"), 4 * torch.finfo(dtype).eps)


class Race(Pair):
    """Our optimizer on the parameters, and torch's on their twins."""

    def __init__(self, params, groups=list, **options):
        super().__init__(params)
        options = {"lr": 0.1, "weight_decay": 0.3} | options
        self.ours = AdamW(groups(self.params), **options)
        self.torchs = torch.optim.AdamW(groups(self.wholes), **options)

    def step(self, times=1, without=()):
        for _ in range(times):
            self.draw_gradients(without)
            self.take_step()

    def take_step(self):
        self.ours.step()
        self.torchs.step()
        self.check()

    def check(self):
        for param, whole in self:
            assert_part_of(param, whole, **rounding(whole.dtype))
            got, want = self.ours.state.get(param, {}), self.torchs.state.get(whole, {})
            assert got.keys() == want.keys()
            for key in want:
                assert isinstance(got[key], DTensor) == (type(param) is DTensor and key != "step")
                value = got[key].to(want[key].device, want[key].dtype)
                assert_part_of(value, want[key], **rounding(whole.dtype))


# ---- Numbers


@on_devices
@on_ranks(2)
def test_it_matches_torch_with_every_option(rank, world):
    for options in [
        {},
        {"amsgrad": True, "betas": (0.5, 0.6)},
        {"maximize": True, "weight_decay": 0.0, "eps": 0.1},
        {"betas": (0.0, 0.0), "foreach": True},
        {"lr": torch.tensor([0.05]), "betas": (torch.tensor(0.75), torch.tensor(0.875))},
        {"fused": True},
    ]:
        race = Race([*sharded(), plain(3, 5), plain()], **options)
        race.step(3)
        race.check_gradients(rtol=0, atol=0)


@on_devices
@on_ranks(2)
def test_one_group_may_mix_every_dtype(rank, world):
    dtypes = FP64, FP32, BF16, FP16, torch.complex64, torch.complex128
    # Torch's own loop computes in 16 bits, where the default eps is zero.
    Race([p for dtype in dtypes for p in sharded(dtype)], amsgrad=True, eps=0.01).step(3)


def test_a_long_run_stays_with_torch():
    race = Race([plain(20, dtype=FP64)], lr=1e-3)
    for _ in range(1000):
        race.draw_gradients()
        race.ours.step()
        race.torchs.step()
    assert_part_of(race.params[0], race.wholes[0], rtol=0, atol=1e-13)


@on_ranks(2)
def test_a_parameter_without_a_gradient_keeps_its_value_and_its_count(rank, world):
    race = Race([*sharded(), plain(4)])
    race.step(without=range(6))
    assert not race.ours.state
    race.step(without=[0, 2, 5])
    race.step(2, without=[1])


@on_ranks(2)
def test_groups_schedulers_and_closures_work_as_in_torch(rank, world):
    def groups(params):
        return [{"params": params[:2], "weight_decay": 0}, {"params": params[2:4], "amsgrad": True}]

    race = Race(sharded(), groups)
    race.step()
    race.ours.add_param_group({"params": race.params[4], "maximize": True})
    race.torchs.add_param_group({"params": race.wholes[4], "maximize": True})
    cycle = functools.partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=10)
    schedulers = [cycle(race.ours), cycle(race.torchs)]  # which changes the betas too
    for _ in range(3):
        race.step()
        for scheduler in schedulers:
            scheduler.step()

    def closure():
        assert torch.is_grad_enabled()
        race.draw_gradients()
        return 7

    assert race.ours.step(closure) == 7
    race.torchs.step()
    race.check()


# ---- Kinds of parameter


@on_ranks(4)
def test_one_group_may_mix_meshes_and_tensor_parallelism(rank, world):
    Race(two_dimensional_mix()).step(2)


@on_ranks(2)
def test_it_takes_fsdp2s_parameters_and_offloaded_ones(rank, world):
    theirs = sharded(shard=torch.distributed.fsdp.fully_shard, shapes=[(13, 7), (1, 5)])
    Race([*theirs, *sharded(offload_policy=fsdpc.CPUOffloadPolicy(pin_memory=False))]).step(2)


@on_devices
@on_ranks(1)
def test_it_takes_tensors_however_they_lie_in_memory(rank, world):
    room = torch.zeros(6, 8)
    last = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    values = [last, torch.randn(3, 4).T, room[:, ::2], torch.randn(5), torch.randn(3) + 1j]
    race = Race(map(nn.Parameter, [*values, torch.randn(1)]), amsgrad=True)
    race.step(2)
    assert not room[:, 1::2].any()
    for make in lambda: torch.ones(()).expand(5), lambda: torch.arange(5.0):
        race.draw_gradients()
        for params in race.params, race.wholes:
            params[3].grad = make()
        race.params[4].grad = race.wholes[4].grad.conj().resolve_conj().conj()
        race.params[5].grad = (-1j * race.wholes[5].grad).conj().imag
        race.take_step()


@pytest.mark.parametrize("role", ["param", "grad", "exp_avg", "exp_avg_sq", "step", "lr"])
def test_one_negated_view_among_plain_tensors_counts_by_its_values(role):
    race = Race([plain(5), plain(3)])
    race.step()
    race.draw_gradients()
    param = race.params[1]
    if role == "param":
        param.data = torch._neg_view(-param.data)
    elif role == "grad":
        param.grad = torch._neg_view(-param.grad)
    elif role == "lr":
        race.ours.param_groups[0]["lr"] = torch._neg_view(torch.tensor(-0.1, dtype=FP64))
    else:
        race.ours.state[param][role] = torch._neg_view(-race.ours.state[param][role])
    race.take_step()


def test_a_tensor_subclass_is_stepped_by_its_own_operators():
    whole, other = plain(5), plain(3)
    both = nn.Parameter(TwoTensor(whole.detach().clone(), whole.detach().clone()))
    ours, torchs = AdamW([both, other], amsgrad=True), torch.optim.AdamW([whole], amsgrad=True)
    whole.grad, other.grad = torch.randn(5), torch.randn(3)
    both.grad = TwoTensor(whole.grad.clone(), whole.grad.clone())
    ours.step()
    torchs.step()
    assert torch.equal(both.a, whole) and torch.equal(both.b, whole)
    assert ours.state[other]["step"] == 1


@on_devices
@on_ranks(1)
def test_a_parameter_listed_twice_is_stepped_twice_as_in_torch(rank, world):
    with pytest.warns(UserWarning, match="duplicate"):
        race = Race([plain(9), plain(3)], lambda params: [*params, params[0]], foreach=False)
    race.step(2)


@on_ranks(2)
def test_a_gradient_in_another_layout_is_moved_to_its_parameters(rank, world):
    mesh = mesh_of(world)
    race = Race([nn.Parameter(distribute_tensor(torch.ones(6), mesh, [Replicate()])), *sharded()])
    race.draw_gradients()
    race.params[0].grad = DTensor.from_local(race.wholes[0].grad / 2, mesh, [Partial()])
    race.params[2].grad = distribute_tensor(race.wholes[2].grad, mesh, [Replicate()])
    race.params[3].grad = race.wholes[3].grad.clone()
    race.take_step()


# ---- Users' changes


@on_ranks(2)
def test_it_follows_replaced_shards_and_state(rank, world):
    race = Race([*sharded(), plain(4)])
    race.step()
    old = [local(param) for param in race.params[:5]]
    kept = copy.deepcopy(old)
    for param in race.params[:5]:
        param._local_tensor = local(param).clone()
    race.params[5].data = race.params[5].data.clone()
    for optimizer, params in (race.ours, race.params), (race.torchs, race.wholes):
        del optimizer.state[params[0]]
        optimizer.state[params[1]]["exp_avg"] = torch.ones_like(params[1])
        optimizer.state[params[2]]["step"] = torch.tensor(9.0, dtype=FP64)
    race.ours.state[race.params[3]]["step"] = 1
    state = race.ours.state[race.params[4]]
    state["exp_avg_sq"] = state["exp_avg_sq"].double()
    race.step(2)
    assert state["exp_avg_sq"].dtype == FP64
    assert all(map(torch.equal, old, kept))


def test_it_keeps_no_gradient_or_state_alive():
    race = Race([plain(4)])
    race.step()
    [param] = race.params
    references = [weakref.ref(t) for t in (param.grad, *race.ours.state[param].values())]
    race.ours.zero_grad()
    race.ours.state.clear()
    assert not any(reference() is not None for reference in references)


@on_ranks(1)
def test_a_step_counts_as_a_write_in_place(rank, world):
    race = Race([*sharded(), plain(4)])
    race.step()
    tensors = [*race.params, *(t for state in race.ours.state.values() for t in state.values())]
    tensors += map(local, list(tensors))
    before = [tensor._version for tensor in tensors]
    loss = race.params[-1].square().sum()
    race.step()
    assert all(tensor._version > old for tensor, old in zip(tensors, before, strict=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_made_in_inference_mode_serves_later_steps():
    race = Race([plain(4)])
    race.draw_gradients()
    with torch.inference_mode():
        race.ours.step()
    race.torchs.step()
    race.step()
    assert not any(t.is_inference() for t in race.ours.state[race.params[0]].values())


@pytest.mark.slow
def test_a_copied_or_compiled_optimizer_steps_alike():
    race = Race([plain(4)])
    race.step()
    race.ours = copy.deepcopy(race.ours)
    race.params = race.ours.param_groups[0]["params"]
    race.ours.step = torch.compile(race.ours.step, backend="eager")
    race.step(2)


def test_a_dry_run_on_tensors_without_values_builds_the_state():
    for context in FakeTensorMode(), torch.device("meta"):
        with context:
            param = plain(3)
            param.grad, optimizer = torch.ones(3), AdamW([param])
            assert fsdpc.clip_grad_norm_(param, 1).shape == ()
            optimizer.step()
            assert optimizer.state[param]["exp_avg"].shape == (3,)


def test_bad_input_is_named_and_changes_nothing():
    with pytest.raises(NotImplementedError, match=r"use torch\.optim\.AdamW"):
        AdamW([plain(1)], differentiable=True)
    with pytest.raises(NotImplementedError, match="decouples"):
        AdamW([{"params": plain(1), "decoupled_weight_decay": False}])
    with pytest.raises(ValueError, match="learning rate"):
        AdamW([plain(1)], lr=-1)

    def sparse(param, state):
        param.grad = param.grad.to_sparse()

    def freed(param, state):
        param.data = torch.zeros(8)[4:]
        param.untyped_storage().resize_(0)

    for spoil, error, message in [
        (sparse, RuntimeError, "gradient of last is sparse"),
        (freed, ValueError, "value of last has no values"),
        (lambda _, s: s.update(exp_avg=torch.ones(3)), ValueError, r"exp_avg of last has shape"),
        (lambda _, s: s.update(exp_avg=None), ValueError, "exp_avg of last is missing"),
        (lambda _, s: s.pop("exp_avg_sq"), ValueError, "state of last has no exp_avg_sq"),
        (lambda _, s: s.pop("step"), ValueError, "state of last has no step"),
    ]:
        race = Race([plain(4), plain(4)], lambda ps: list(zip(["first", "last"], ps, strict=True)))
        race.step()
        spoil(race.params[1], race.ours.state[race.params[1]])
        before = race.params[0].clone()
        with pytest.raises(error, match=message):
            race.ours.step()
        assert torch.equal(race.params[0], before) and race.ours.state[race.params[0]]["step"] == 1


# ---- Whole models


def network(shard=True, **options):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(8, 11), nn.Tanh(), nn.Linear(11, 1)).double()
    if shard:
        for module in model[0], model:
            fsdpc.fully_shard(module, **options)
    return model


def train(model, optimizer, steps):
    for index in steps:
        model(batch(0, index, dtype=FP64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_trained(model, steps, **options):
    whole = network(shard=False)
    train(whole, torch.optim.AdamW(whole.parameters(), **options), range(steps))
    for got, want in zip(model.parameters(), whole.parameters(), strict=True):
        assert_part_of(got, want, rtol=0, atol=1e-13)


@on_devices
@on_ranks(2)
def test_steps_reach_parameters_kept_whole_and_run_each_hook_once(rank, world):
    torch.optim.AdamW([plain(1)])  # so that torch has put its hooks on the base class too
    model, calls = network(reshard_after_forward=False), []
    model.set_reshard_after_backward(False)
    optimizer = AdamW(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    train(model, optimizer, range(3))
    assert_trained(model, 3, lr=0.1)
    assert calls == ["before", "after"] * 3


@pytest.mark.backends("double-nccl")
@on_ranks(1)
def test_on_a_gpu_a_group_takes_two_launches_and_no_wait(rank, world):
    race = Race(sharded(), lr=torch.tensor(0.1))
    race.step()
    race.ours.found_inf, race.ours.grad_scale = torch.zeros(()), torch.tensor(2.0)
    with backends.gpu.journal() as entries, backends.gpu.watching_operators() as operators:
        race.ours.step()
    assert [entry.what for entry in entries if entry.kind == "kernel"] == ["advance", "adamw"]
    assert "_local_scalar_dense" not in operators.seen


# ---- State dicts


@on_ranks(2)
def test_state_dicts_pass_to_and_from_torchs_adamw(rank, world):
    for options in {}, {"amsgrad": True, "fused": True}, {"foreach": True}:
        model = network()
        optimizer = AdamW(model.parameters(), lr=0.1, **options)
        for index, successor in enumerate([torch.optim.AdamW, AdamW, AdamW]):
            train(model, optimizer, [index])
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer = successor(model.parameters())
            assert (
                optimizer.state_dict()["param_groups"][0].keys() == saved["param_groups"][0].keys()
            )
            optimizer.load_state_dict(saved)
        assert_trained(model, 3, lr=0.1, **options)


@on_ranks(3)
def test_the_state_of_an_unsharded_optimizer_is_cut_to_the_shards(rank, world):
    race = Race(sharded())
    race.step()
    race.ours = AdamW(race.params)
    race.ours.load_state_dict(copy.deepcopy(race.torchs.state_dict()))
    race.step()


@pytest.mark.parametrize(
    "order", [1, pytest.param(-1, marks=pytest.mark.slow)], ids=["ours-first", "torchs-first"]
)
def test_a_distributed_checkpoint_resumes_in_the_other_optimizer_on_other_ranks(tmp_path, order):
    first, second = [AdamW, torch.optim.AdamW][::order]

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save(rank, world):
        model = network()
        optimizer = first(model.parameters(), lr=0.1, amsgrad=True)
        train(model, optimizer, range(2))
        dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)

    def resume(rank, world):
        model = network()
        optimizer = second(model.parameters(), amsgrad=True)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, optimizer, range(2, 4))
        assert_trained(model, 4, lr=0.1, amsgrad=True)

    run_ranks(save, 2)
    run_ranks(resume, 3)


# ---- The gradient scaler


@on_ranks(2)
def test_a_scaler_takes_plain_parameters_beside_shards_under_implicit_replication(rank, world):
    race, scaler = Race([*sharded(), plain(3)]), torch.amp.GradScaler("cpu", init_scale=1.0)
    scaler.scale(torch.ones(()))
    race.draw_gradients()
    with implicit_replication():
        scaler.step(race.ours)
    race.torchs.step()
    race.check()


@on_devices
@on_ranks(2)
@pytest.mark.parametrize("unscale_first", [False, True], ids=["scaled", "unscaled"])
def test_under_a_scaler_all_ranks_skip_and_rescale_together(rank, world, unscale_first):
    """The first parameter is a scalar, so by itself the scaler would tell no other rank."""
    race = Race([*sharded(), plain(3, dtype=FP64)])
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=1024.0)
    scaler.scale(torch.ones(()))
    scale = 1024.0
    for overflowing in None, 1, None, 5, None:
        race.draw_gradients()
        for param, whole in race:
            param.grad = spread_like(param, whole.grad * scale)
        if overflowing is not None and rank == 1:
            local(race.params[overflowing].grad).view(-1)[0] = math.inf
        if unscale_first:
            scaler.unscale_(race.ours)
        scaler.step(race.ours)
        scaler.update()
        if overflowing is None:
            race.torchs.step()
            race.check_gradients(rtol=0, atol=0)
        else:
            scale /= 2
        assert scaler.get_scale() == scale
        race.check()
