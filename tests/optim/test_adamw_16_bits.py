"""fsdpc.optim.AdamW on bf16 and fp16: on average it follows torch's AdamW in fp32."""

import copy
import itertools
import math

import backends
import pytest
import torch
import torch.distributed.checkpoint as dcp
from optimized import Bag, assert_part_of, local, mesh_of, plain, sharded, spread_like
from oracle import BF16, FP16, FP32, FP64
from ranks import on_ranks, run_ranks
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import fsdpc
from fsdpc.optim import AdamW, adamw

on_devices = pytest.mark.backends("shm", "double-nccl", "cuda")
in_both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
EXACTLY = {"rtol": 0, "atol": 0}
COUNT = 4096


@pytest.fixture(autouse=True)
def same_values_on_every_rank():
    torch.manual_seed(0)


def filled(value, dtype, count=COUNT):
    return nn.Parameter(torch.full((count,), value, dtype=dtype))


def beside_fp32(param, gradients, grad_dtype=None, **options):
    """By name, the change of the parameter and each moment: ours, and torch's in fp32."""
    start = param.detach().float()
    wide = nn.Parameter(start.clone())
    param.grad_dtype = grad_dtype or param.dtype
    ours, torchs = AdamW([param], **options), torch.optim.AdamW([wide], **options)
    for gradient in gradients:
        param.grad = (torch.ones_like(wide) * gradient).to(param.grad_dtype)
        wide.grad = param.grad.float()
        ours.step()
        torchs.step()
    assert ours.state[param].keys() == torchs.state[wide].keys()
    pairs = {key: (got.float(), torchs.state[wide][key]) for key, got in ours.state[param].items()}
    return pairs | {"change": (param.detach() - start, wide.detach() - start)}


def assert_same_means(pairs):
    for key, (got, want) in pairs.items():
        assert got.double().mean().item() == pytest.approx(want.mean().item(), 0.03, 0), key


# ---- On average


@in_both_dtypes
def test_one_step_ends_at_a_neighbour_of_the_exact_value(dtype):
    param = plain(COUNT, dtype=dtype)
    wide = nn.Parameter(param.detach().double())
    param.grad = torch.randn_like(param) * 1e-3
    wide.grad = param.grad.double()
    AdamW([param], lr=0.1, weight_decay=0.3).step()
    torch.optim.AdamW([wide], lr=0.1, weight_decay=0.3).step()
    below, above = (param.nextafter(torch.full_like(param, to)) for to in (-math.inf, math.inf))
    assert ((below < wide + 1e-6) & (wide - 1e-6 < above)).all()


@in_both_dtypes
@pytest.mark.parametrize("grad_dtype", [None, FP32, FP64], ids=["own", "fp32", "fp64"])
def test_updates_far_below_the_last_place_add_up(dtype, grad_dtype):
    lr = torch.finfo(dtype).eps / 50
    for start in 1.5, -1.5:
        pairs = beside_fp32(filled(start, dtype), [0.3] * 100, grad_dtype, lr=lr, weight_decay=0)
        assert_same_means(pairs)


def test_updates_below_the_least_fp16_add_up():
    assert_same_means(beside_fp32(filled(0.0, FP16), [1.0] * 100, lr=1e-9))


@in_both_dtypes
def test_weight_decay_alone_shrinks_a_weight(dtype):
    decay = torch.finfo(dtype).eps / 50
    assert_same_means(beside_fp32(filled(1.5, dtype), [0.0] * 100, lr=1.0, weight_decay=decay))


@in_both_dtypes
def test_slow_moments_grow_and_decay(dtype):
    options = {"betas": (0.999, 0.999), "amsgrad": True}
    assert_same_means(beside_fp32(filled(0.0, dtype), [1.0] * 500 + [0.0] * 300, **options))


@pytest.mark.parametrize(
    ("size", "grad_dtype"),
    [(1e-7, FP16), (1e-5, FP16), (1e-4, FP16), (1e4, FP16), (1e-9, FP32), (1e9, FP32)],
)
def test_fp16_takes_the_steps_of_fp32_for_gradients_of_any_size(size, grad_dtype):
    gradients = (size * (torch.randn(COUNT) + 0.5) for _ in range(60))
    got, want = beside_fp32(filled(0.0, FP16), gradients, grad_dtype, amsgrad=True)["change"]
    assert (got - want).norm() < 0.03 * want.norm()


@in_both_dtypes
def test_infinities_and_nan_spread_as_in_fp32(dtype):
    special = torch.tensor([0.0, 1.0, math.inf, -math.inf, math.nan])
    values, gradient = torch.cartesian_prod(special, special).T
    for got, want in beside_fp32(nn.Parameter(values.to(dtype)), [gradient] * 2).values():
        assert torch.equal(got.isfinite(), want.isfinite())  # torch's lerp turns inf into NaN


def test_parameters_steps_and_neighbours_round_independently():
    params = [filled(1.5, BF16, 4 * COUNT) for _ in range(3)]
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    optimizer, draws = AdamW(groups, lr=2**-8, weight_decay=0), []
    for _ in range(4):
        for param in params:
            nn.init.constant_(param, 1.5)
            param.grad = torch.ones_like(param)
        optimizer.step()
        draws += [(param != 1.5).float().roll(shift) for param in params for shift in (0, 1, 64)]
    correlations = torch.stack(draws).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 5 / math.sqrt(4 * COUNT)


# ---- Bit for bit


def take_steps(optimizer, steps, size=1.0):
    """Its parameters get gradients that depend on the step and their shapes alone."""
    for step in steps:
        torch.manual_seed(step)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = spread_like(param, (torch.randn(param.shape) * size).to(param.dtype))
        optimizer.step()


def assert_same_bits(optimizer, whole):
    pairs = zip(optimizer.param_groups[0]["params"], whole.param_groups[0]["params"], strict=True)
    for param, twin in pairs:
        assert_part_of(param, twin, **EXACTLY)
        assert optimizer.state[param].keys() == whole.state[twin].keys()
        for key, value in optimizer.state[param].items():
            assert_part_of(value, whole.state[twin][key], **EXACTLY)


def check_against_whole(params):
    wholes = [plain(*param.shape, dtype=param.dtype) for param in params]
    for param, whole in zip(params, wholes, strict=True):
        local(param).detach().copy_(local(spread_like(param, whole)))
    optimizers = [AdamW(each, amsgrad=True) for each in (params, wholes)]
    for optimizer in optimizers:
        take_steps(optimizer, range(2))
    assert_same_bits(*optimizers)


@on_devices
@on_ranks(3)
def test_shards_on_any_dimension_get_the_bits_of_the_whole_parameter(rank, world):
    def last(param):
        return Shard(param.ndim - 1)

    params = sharded(FP32) + sharded(BF16) + sharded(FP16)
    params += sharded(BF16, shapes=[(5, 48), (4, 3, 7), (6, 2)], shard_placement_fn=last)
    params += sharded(FP16, shapes=[(3, 7, 5)], shard_placement_fn=lambda _: Shard(1))
    check_against_whole(params)


@on_ranks(4)
def test_replicas_and_tensor_parallel_shards_get_them_too(rank, world):
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    parallel = [
        distribute_tensor(torch.zeros(8, 6, dtype=BF16), mesh["tp"], [placement])
        for placement in (Shard(0), Shard(1), Replicate())
    ]
    both = fsdpc.fully_shard(Bag(map(nn.Parameter, parallel)), mesh=mesh["dp"])
    check_against_whole([*sharded(BF16, mesh=mesh), *both.parameters()])


@on_ranks(4)
def test_shards_cut_on_two_inner_dimensions_round_independently(rank, world):
    whole = torch.full((4, 32, 32), 1.5, dtype=BF16)
    param = nn.Parameter(distribute_tensor(whole, mesh_of(2, 2), [Shard(1), Shard(2)]))
    param.grad = torch.ones_like(param)
    AdamW([param], lr=2**-8, weight_decay=0).step()
    rows = param.full_tensor().view(-1, 16)
    assert len(rows.float().unique(dim=0)) > 0.95 * len(rows)


@on_devices
@on_ranks(1)
def test_the_layout_in_memory_and_a_wider_gradient_change_no_bit(rank, world):
    for dtype in BF16, FP16:
        values, gradient = torch.randn(2, 30, 20, dtype=dtype)
        spaced = torch.zeros(30, 40, dtype=dtype)[:, ::2].copy_(values)
        results = []
        for layout, grad_dtype in itertools.product(
            [values, values.T.contiguous().T, spaced], [dtype, FP32, FP64]
        ):
            copied = torch.empty_strided(layout.shape, layout.stride(), dtype=dtype).copy_(layout)
            param = nn.Parameter(copied)
            param.grad_dtype = grad_dtype
            param.grad, optimizer = gradient.to(grad_dtype), AdamW([param])
            for _ in range(2):
                optimizer.step()
            results.append([param, *optimizer.state[param].values()])
        assert all(all(map(torch.equal, result, results[0])) for result in results)


@in_both_dtypes
def test_a_tensor_subclass_gets_the_bits_of_a_plain_tensor(dtype):
    whole = plain(100, dtype=dtype)
    both = nn.Parameter(TwoTensor(whole.detach().clone(), whole.detach().clone()))
    whole.grad = torch.randn_like(whole) * 1e-4
    both.grad = TwoTensor(whole.grad.clone(), whole.grad.clone())
    for optimizer in [AdamW([both]), AdamW([whole])] * 3:
        optimizer.step()
    assert torch.equal(both.a, whole) and torch.equal(both.b, whole)


@on_devices
@on_ranks(1)
def test_a_device_without_kernels_gets_the_same_bits(rank, world):
    values = torch.randn(100, dtype=FP16)
    usual, other = (AdamW([nn.Parameter(values.clone())]) for _ in range(2))
    take_steps(usual, range(3), size=1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adamw, "has_kernels", lambda device: False)
        take_steps(other, range(3), size=1e-4)
    assert torch.equal(usual.param_groups[0]["params"][0], other.param_groups[0]["params"][0])


@pytest.mark.parametrize("mode", [torch.device("meta"), FakeTensorMode()], ids=["meta", "fake"])
def test_parameters_without_values_can_be_stepped(mode):
    with mode:
        param = filled(1.5, BF16)
        param.grad = torch.ones_like(param)
    optimizer = AdamW([param])
    optimizer.step()
    assert optimizer.state[param]["step"] == 1


@on_devices
@on_ranks(2)
def test_a_scaler_keeps_the_gradients_that_fp16_holds_only_when_scaled(rank, world):
    scale = 2.0**20
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=scale)
    scaler.scale(torch.ones(()))
    params = sharded(FP16) + sharded(FP32)
    wholes = [nn.Parameter(param.full_tensor().detach().clone()) for param in params]
    for param, whole in zip(params, wholes, strict=True):
        scaled = (torch.randn(param.shape) * 0.01).to(param.dtype)
        param.grad, whole.grad_dtype = spread_like(param, scaled.clone()), FP32
        whole.grad = scaled.float() / scale
    optimizer, unscaled = AdamW(params, lr=0.1), AdamW(wholes, lr=0.1)
    scaler.step(optimizer)
    unscaled.step()
    assert_same_bits(optimizer, unscaled)
    for param, whole in zip(params, wholes, strict=True):
        assert_part_of(param.grad, whole.grad.to(param.dtype), **EXACTLY)


def test_a_parameter_without_a_gradient_does_not_change_the_others_noise():
    results = []
    for used in slice(0, 2), slice(1, 2):
        params = [filled(1.5, BF16), filled(1.5, BF16)]
        for param in params[used]:
            param.grad = torch.ones_like(param)
        AdamW(params).step()
        results.append(params[1])
    assert torch.equal(*results)


@pytest.mark.backends("double-nccl")
@on_ranks(2)
def test_on_a_gpu_even_the_first_step_takes_two_launches_and_no_wait(rank, world):
    params = sharded(FP16)
    for param in params:
        param.grad_dtype = FP32
        param.grad = spread_like(param, torch.randn(param.shape))
    with backends.gpu.journal() as entries, backends.gpu.watching_operators() as operators:
        AdamW(params).step()
    assert [entry.what for entry in entries if entry.kind == "kernel"] == ["advance", "adamw"]
    assert "_local_scalar_dense" not in operators.seen


# ---- The state


@pytest.mark.parametrize(
    ("dtype", "given", "kept"),
    [
        (FP16, (FP16, FP16), (BF16, BF16)),
        (BF16, (FP32, FP32), (FP32, FP32)),
        (FP16, (BF16, FP64), (FP32, FP64)),
        (FP32, (BF16, FP16), (FP32, FP32)),
    ],
)
def test_moments_of_another_dtype_lose_no_update(dtype, given, kept):
    param, keys = filled(1.5, dtype), ("exp_avg", "exp_avg_sq")
    optimizer = AdamW([param], lr=1e-4, betas=(0.9999, 0.9999), weight_decay=0)
    state = optimizer.state[param]
    state |= {key: torch.ones(COUNT, dtype=d) for key, d in zip(keys, given, strict=True)}
    state["step"], param.grad = torch.tensor(1e6), torch.zeros_like(param)
    for _ in range(100):
        optimizer.step()
    assert tuple(state[key].dtype for key in keys) == kept
    for start, tensor in (1.5, param), (1, state[keys[0]]), (1, state[keys[1]]):
        assert start - tensor.double().mean().item() == pytest.approx(0.01, rel=0.05)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex_fp16_steps_as_pairs_of_real_numbers():
    real = filled(1.5, FP16, 64)
    param = nn.Parameter(torch.view_as_complex(real.detach().clone().view(-1, 2)))
    real.grad = torch.full_like(real, 1e-4)
    param.grad = torch.view_as_complex(real.grad.view(-1, 2))
    for each in real, param:
        AdamW([each]).step()
    assert torch.equal(torch.view_as_real(param).flatten(), real)


@in_both_dtypes
@on_ranks(2)
def test_a_loaded_state_dict_continues_with_the_same_bits(rank, world, dtype):
    params, wholes = sharded(dtype), []
    for param in params:
        wholes.append(nn.Parameter(param.full_tensor().detach().clone()))
    optimizer, unbroken = AdamW(params, amsgrad=True), AdamW(wholes, amsgrad=True)
    take_steps(optimizer, range(2), size=1e-4)
    take_steps(unbroken, range(2), size=1e-4)
    saved = copy.deepcopy([optimizer.state_dict(), unbroken.state_dict()])
    take_steps(unbroken, range(2, 4), size=1e-4)
    before = [local(param).detach().clone() for param in params]
    for state_dict in saved:
        for param, values in zip(params, before, strict=True):
            local(param).detach().copy_(values)
        optimizer = AdamW(params)
        optimizer.load_state_dict(state_dict)
        take_steps(optimizer, range(2, 4), size=1e-4)
        assert_same_bits(optimizer, unbroken)


@in_both_dtypes
def test_fp32_moments_stay_fp32_through_a_state_dict(dtype):
    model = nn.Linear(9, 7)
    unbroken = AdamW(model.parameters())
    take_steps(unbroken, range(2))
    resumed = AdamW(copy.deepcopy(model.to(dtype)).parameters())
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    for optimizer in unbroken, resumed:
        take_steps(optimizer, range(2, 4))
    assert_same_bits(resumed, unbroken)
    assert {state["exp_avg_sq"].dtype for state in resumed.state.values()} == {FP32}


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_the_state_of_an_fp16_parameter_passes_to_and_from_torchs_adamw():
    param = plain(50, dtype=FP16)
    optimizer = AdamW([param], eps=1e-3)
    for step, successor in enumerate([torch.optim.AdamW, AdamW, AdamW]):
        take_steps(optimizer, [step])
        saved, optimizer = optimizer.state_dict(), successor([param])
        optimizer.load_state_dict(saved)
    assert optimizer.state[param]["step"] == 3 and param.isfinite().all()


def test_a_distributed_checkpoint_continues_with_the_same_bits_on_other_ranks(tmp_path):
    def build(wrap=fsdpc.fully_shard):
        torch.manual_seed(0)
        model = wrap(nn.Linear(9, 7, dtype=FP16))
        optimizer = AdamW(model.parameters())
        return model, optimizer

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save(rank, world):
        model, optimizer = build()
        take_steps(optimizer, range(2), size=1e-4)
        dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)

    def resume(rank, world):
        model, optimizer = build()
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        take_steps(optimizer, range(2, 4), size=1e-4)
        _, unbroken = build(lambda model: model)
        take_steps(unbroken, range(4), size=1e-4)
        assert_same_bits(optimizer, unbroken)

    run_ranks(save, 2)
    run_ranks(resume, 3)
