"""A parameter's `grad_dtype`, and gradients that are wider than the weight that computed them."""

import copy

import pytest
import torch
from meshes import mesh_of
from oracle import (
    BF16,
    FP16,
    FP32,
    FP64,
    CloseTwins,
    Twins,
    assert_same,
    assert_shard_of,
    batch,
    whole_of,
)
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from toys import KEPT, LARGE, SMALL, dtype_id, rows

import fsdpc
from fsdpc import MixedPrecisionPolicy, fully_shard


class Emit(torch.autograd.Function):
    """Its backward gives the weight a chosen gradient, in that gradient's own dtype."""

    @staticmethod
    def forward(ctx, weight, gradient):
        ctx.gradient = gradient
        return torch.zeros((), device=weight.device)

    @staticmethod
    def backward(ctx, _):
        return ctx.gradient.clone(), None


class Emitter(nn.Module):
    def __init__(self, master=BF16, **attributes):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False, dtype=master)
        for name, value in attributes.items():
            setattr(self.layer.weight, name, value)

    def forward(self, get_gradients):
        terms = [Emit.apply(self.layer.weight, gradient) for gradient in get_gradients()]
        return sum(terms, torch.zeros((), requires_grad=True)).clone()


def emit(model, *gradients):
    """One backward, with one use of the weight for each gradient."""
    model(lambda: gradients).backward()


def assert_sums_in(model, dtype, arriving=BF16):
    """Three microbatches add up with the precision of `dtype`, which `.grad` has too."""
    __tracebackhide__ = True
    model.zero_grad()
    for i, values in enumerate([[LARGE] * 4, SMALL, [-LARGE] * 4]):
        model.set_requires_gradient_sync(i == 2)
        emit(model, rows(values, arriving))
    weight = model.layer.weight
    assert weight.grad_dtype is dtype
    assert_shard_of(weight.grad, rows(KEPT[dtype], dtype))
    assert weight.grad._spec.tensor_meta.dtype is dtype


@on_ranks(1, 2)
@pytest.mark.parametrize(
    ("master", "grad"), [(BF16, FP32), (FP16, FP32), (FP32, FP64), (FP32, BF16)], ids=dtype_id
)
def test_a_grad_dtype_is_that_of_the_sum_and_of_the_shards_gradient(rank, world, master, grad):
    assert_sums_in(fully_shard(Emitter(master, grad_dtype=grad)), grad, master)


@on_ranks(2)
def test_by_default_the_sum_has_the_master_dtype_whatever_computes(rank, world):
    for master in FP32, BF16:
        assert_sums_in(fully_shard(Emitter(master), mp_policy=MixedPrecisionPolicy(BF16)), master)


@on_ranks(2)
def test_a_grad_dtype_may_be_set_and_changed_after_sharding(rank, world):
    for reshard in True, False:
        model = fully_shard(Emitter(), reshard_after_forward=reshard)
        for dtype in FP32, BF16, FP64:
            model.zero_grad()
            model.layer.weight.grad_dtype = dtype
            assert_sums_in(model, dtype)


def loaded(model, **options):
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, **options)
    return model


def swapped_in(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    return loaded(model)


REBUILDS = {
    "cast": lambda model: model.to(FP16),
    "there_and_back": lambda model: model.to(FP32).to(BF16),
    "to_empty": lambda model: model.to("meta").to_empty(device=torch.get_default_device()),
    "assign": lambda model: loaded(model, assign=True),
    "swap": swapped_in,
    "deepcopy": copy.deepcopy,
}


@on_ranks(2)
@pytest.mark.parametrize("rebuild", REBUILDS)
def test_a_grad_dtype_outlasts_whatever_rebuilds_the_shard(rank, world, rebuild):
    before, after = fully_shard(Emitter(grad_dtype=FP32)), fully_shard(Emitter())
    after.layer.weight.grad_dtype = FP32
    for model in map(REBUILDS[rebuild], (before, after)):
        assert model.layer.weight.grad_dtype is FP32
        assert_sums_in(model, FP32)


@on_ranks(2)
def test_only_a_grad_dtype_that_was_chosen_stays_behind_in_a_cast(rank, world):
    assert_sums_in(fully_shard(Emitter(FP32)).to(BF16), BF16)
    assert_sums_in(fully_shard(Emitter(FP32, grad_dtype=FP32)).to(BF16), FP32)
    model = fully_shard(Emitter(FP32, grad_dtype=FP32))
    model.layer.to(BF16)  # which passes no unit
    assert_sums_in(model, FP32)
    model = fully_shard(Emitter(FP32))
    model.layer.weight.grad_dtype = FP32
    assert_sums_in(copy.deepcopy(model).to(BF16), FP32)
    assert_sums_in(model.to(BF16), FP32)


@on_ranks(2)
def test_a_cast_leaves_a_gradient_of_a_chosen_dtype_as_it_is(rank, world):
    model = fully_shard(Emitter(grad_dtype=FP32))
    emit(model, rows([257] * 4))
    emit(model.to(FP16), rows([2**-4] * 4))
    assert_shard_of(model.layer.weight.grad, rows([257 + 2**-4] * 4))


@on_ranks(2)
def test_the_uses_of_one_weight_add_up_in_its_grad_dtype(rank, world):
    plain, model = Emitter(grad_dtype=FP32), fully_shard(Emitter(grad_dtype=FP32))
    for each in plain, model:
        emit(each, rows([256] * 4, BF16), rows([1] * 4, BF16))
    assert_same(plain.layer.weight.grad, rows([257] * 4))
    assert_shard_of(model.layer.weight.grad, plain.layer.weight.grad)


@on_ranks(1, 3)
@pytest.mark.parametrize("reduce", [FP32, None], ids=dtype_id)
@pytest.mark.parametrize("microbatches", [1, 2])
def test_an_fp32_gradient_of_a_bf16_weight_is_reduced_unrounded(rank, world, reduce, microbatches):
    def loss(model, rank, index):
        return model(lambda: [batch(rank, index, (4, 4))])

    twins = Twins(lambda: Emitter(FP32), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(BF16, reduce))
    twins.train(loss, steps=2, microbatches=microbatches)
    twins.backward(loss)
    gradient = whole_of(twins.shards["layer.weight"].grad)
    assert (gradient != gradient.to(BF16)).all()


@on_ranks(2)
def test_a_bf16_gradient_reaches_the_engine_as_bf16(rank, world):
    model = fully_shard(nn.Linear(8, 8), mp_policy=MixedPrecisionPolicy(BF16))
    model(batch(rank, 0)).sum().backward()
    assert fsdpc.report(model).units[0].gradient_dtypes == {"weight": (BF16,), "bias": (BF16,)}


@on_ranks(2)
def test_a_tensor_parallel_sum_of_gradients_runs_in_the_reduce_dtype(rank, world):
    class Norm(nn.Module):
        def forward(self):
            weight = self.weight.to_local(grad_placements=[Partial()])
            return (weight * (1 if rank else 256)).sum()

    mesh, model = mesh_of(data=1, tensor=2), Norm()
    model.weight = nn.Parameter(distribute_tensor(torch.ones(4), mesh["tensor"], [Replicate()]))
    fully_shard(model, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(BF16))().backward()
    assert model.weight.grad.to_local().tolist() == [257] * 4


@on_ranks(4)
@pytest.mark.parametrize("way", ["replicas", "offload", "hook"])
def test_a_grad_dtype_goes_with_the_other_options(rank, world, way):
    options = {
        "replicas": {"mesh": mesh_of(replicas=2, shards=2)},
        "offload": {"offload_policy": fsdpc.CPUOffloadPolicy(pin_memory=False)},
    }.get(way, {})
    if way == "offload" and torch.get_default_device().type != "cpu":
        pytest.skip("the oracle compares tensors on one device")
    twins = CloseTwins(lambda: Emitter(grad_dtype=FP32), rank, world).shard("", **options)
    seen = []
    twins.shards["layer.weight"].register_post_accumulate_grad_hook(
        lambda p: seen.append((p.grad + 0).dtype)
    )
    if way == "hook":
        twins.model.set_all_reduce_hook(lambda flat: seen.append(flat.dtype))
    for _ in range(2):  # the second adds to the first
        twins.backward(lambda model, r, i: model(lambda: [batch(r, i, (4, 4))]))
    assert seen == [FP32] * (4 if way == "hook" else 2)


@on_ranks(2, 4)
def test_with_none_a_gradient_has_the_widest_dtype_that_arrived_on_any_rank(rank, world):
    model = fully_shard(Emitter(grad_dtype=None), mesh=mesh_of(replicas=world // 2, shards=2))
    weight, last = model.to(FP16).to(BF16).layer.weight, rank == world - 1
    assert weight.grad_dtype is None
    for arriving, value in (BF16, 256), (FP32, 257), (BF16, 256):
        model.zero_grad()
        model.set_requires_gradient_sync(False)
        emit(model, *[rows([value * world] * 4, arriving)] * last)
        model.set_requires_gradient_sync(True)
        emit(model, *[rows([0] * 4, BF16)] * (rank > 0))
        assert_same(whole_of(weight.grad), rows([value] * 4, arriving))
    weight.grad = torch.ones_like(weight, dtype=FP64)
    emit(model, rows([256] * 4, BF16))
    assert_same(whole_of(weight.grad), rows([257] * 4, FP64))


@on_ranks(2)
def test_with_none_fp64_compute_is_summed_in_fp64(rank, world):
    model = fully_shard(Emitter(FP32, grad_dtype=None), mp_policy=MixedPrecisionPolicy(FP64))
    gradient = rows([1 + 2**-40] * 4, FP64)
    emit(model, gradient)
    assert_shard_of(model.layer.weight.grad, gradient)


@on_ranks(2)
@pytest.mark.parametrize("chosen", [False, True])
def test_inference_mode_does_not_disturb_a_grad_dtype(rank, world, chosen):
    model = Emitter(FP32, **({"grad_dtype": FP32} if chosen else {}))
    with torch.inference_mode():
        fully_shard(model)
        model(list)
        twin = copy.deepcopy(model)
    for each in model, twin:
        assert_sums_in(each.to(BF16), FP32 if chosen else BF16)


@on_ranks(2)
def test_a_gathered_tensor_parallel_weight_is_not_mistaken_for_its_shard(rank, world):
    mesh, model = mesh_of(data=1, tensor=2), nn.Sequential(nn.Linear(8, 8))
    parallelize_module(model[0], mesh["tensor"], ColwiseParallel())
    for unit in model[0], model:
        fully_shard(unit, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(BF16))
    model[0].unshard()
    model.float()
    model(batch(0, 0)).sum().backward()
    assert model[0].weight.grad_dtype is model[0].weight.grad.dtype is FP32


@on_ranks(2)
def test_with_none_and_a_reduce_dtype_a_gradient_stays_in_that(rank, world):
    model = fully_shard(Emitter(grad_dtype=None), mp_policy=MixedPrecisionPolicy(BF16, FP32))
    emit(model, rows([1 if rank else 256] * 4, BF16))
    assert_shard_of(model.layer.weight.grad, rows([128.5] * 4))


@on_ranks(2)
def test_ranks_that_disagree_about_a_grad_dtype_all_raise(rank, world):
    model = fully_shard(Emitter(grad_dtype=FP32 if rank else BF16))
    with pytest.raises(RuntimeError, match=r"grad_dtype of layer\.weight is bfloat16 on rank 0"):
        emit(model)


@on_ranks(2)
def test_clipping_and_adamw_take_fp32_gradients_of_bf16_weights(rank, world):
    torch.manual_seed(0)
    model, gradient = Emitter(grad_dtype=FP32), batch(0, 0, (4, 4))
    plain = nn.Parameter(model.layer.weight.detach().float())
    emit(fully_shard(model), gradient)
    weight, plain.grad = model.layer.weight, gradient.clone()

    norm = fsdpc.clip_grad_norm_(model.parameters(), 0.5)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_([plain], 0.5))
    torch.testing.assert_close(whole_of(weight.grad), plain.grad)
    optimizer = fsdpc.optim.AdamW([weight], lr=0.1)
    optimizer.step()
    torch.optim.AdamW([plain], lr=0.1).step()
    got, below = whole_of(weight).float(), plain.detach().view(torch.int32) & ~0xFFFF
    assert ((got == below.view(FP32)) | (got == (below + 0x10000).view(FP32))).all()
    assert type(optimizer.state[weight]["exp_avg"]) is DTensor


@on_ranks(2)
def test_a_summary_counts_gradients_in_their_own_dtype(rank, world):
    summary = fsdpc.summary(fully_shard(Emitter(grad_dtype=FP32)))
    (unit,) = summary.units
    assert (unit.master_dtypes, unit.reduce_dtypes, unit.grad_dtypes) == ((BF16,), (FP32,), (FP32,))
    assert (summary.shard_bytes, summary.gradient_bytes, summary.optimizer_bytes) == (16, 32, 32)
