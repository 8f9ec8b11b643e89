"""fsdpc.clip_grad_norm_ on shards, against torch's on whole gradients."""

import math

import backends
import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from optimized import Pair, local, mesh_of, plain, sharded, two_dimensional_mix
from oracle import BF16, FP16, FP32, FP64, batch
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fsdpc
from fsdpc import clip_grad_norm_

ORDERS = [2, 1, 3.5, "inf", -math.inf, -1, 0]


@pytest.fixture(autouse=True)
def same_values_on_every_rank():
    torch.manual_seed(0)


def assert_alike_on_every_rank(norm):
    found = [None] * dist.get_world_size()
    with torch.device("cpu"):
        dist.all_gather_object(found, (norm.dtype, norm.item().hex()))
    assert len(set(found)) == 1, found


def check_clipping(pair, order=2, max_norm=1e-4, **tolerance):
    got = clip_grad_norm_(iter(pair.params), max_norm, order)
    want = nn.utils.clip_grad_norm_(pair.wholes, max_norm, order)
    assert type(got) is torch.Tensor
    tolerance = {"rtol": 1e-6, "atol": 0} | tolerance
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    pair.check_gradients(**tolerance)
    assert_alike_on_every_rank(got)


def check_every_order(params):
    pair = Pair(params)
    for order in ORDERS:
        pair.draw_gradients(without=[len(params) - 2])
        check_clipping(pair, order)


@pytest.mark.backends("shm", "double-nccl", "cuda")
@on_ranks(1, 3)
def test_sharded_scalar_and_plain_gradients_each_count_once(rank, world):
    check_every_order([plain(3, 2), *sharded(), plain(4), plain()])


@on_ranks(4)
def test_gradients_on_any_mix_of_meshes_each_count_once(rank, world):
    check_every_order(two_dimensional_mix())


@on_ranks(4)
def test_meshes_of_which_none_spans_the_others_are_all_searched(rank, world):
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    alone = nn.Parameter(distribute_tensor(torch.ones(7), mesh["tp"], [Shard(0)]))
    check_every_order([*sharded(mesh=mesh["dp"]), alone])


@on_ranks(2)
def test_it_takes_fsdp2s_gradients_and_offloaded_ones(rank, world):
    check_every_order(sharded(shard=torch.distributed.fsdp.fully_shard, shapes=[(13, 7), (1, 5)]))
    check_every_order(sharded(offload_policy=fsdpc.CPUOffloadPolicy(pin_memory=False)))


@on_ranks(2)
def test_mixed_dtypes_are_measured_exactly_and_reported_in_the_widest(rank, world):
    for dtypes in [BF16], [FP16], [BF16, FP16], [FP32, torch.complex64, BF16], [FP64, BF16]:
        pair = Pair([param for dtype in dtypes for param in sharded(dtype)])
        pair.draw_gradients(scale=30)  # the sum of the squares is beyond fp16
        wholes = [whole.grad for whole in pair.wholes]
        exact = torch.cat([g.flatten().to(torch.complex128) for g in wholes]).norm()
        got = clip_grad_norm_(pair.params, 100)
        assert got.dtype == nn.utils.get_total_norm(wholes).dtype
        torch.testing.assert_close(got, exact.to(got.dtype), rtol=1e-14, atol=0)
        for grad in wholes:
            grad *= 100 / (exact.item() + 1e-6)
        pair.check_gradients()


@on_ranks(2)
def test_terms_of_a_sum_are_added_before_they_are_measured(rank, world):
    mesh = mesh_of(world)
    param = nn.Parameter(distribute_tensor(torch.ones(2), mesh, [Replicate()]))
    term = torch.tensor([[5.0, -1.0], [-2.0, 5.0]])[rank]
    param.grad = DTensor.from_local(term, mesh, [Partial()])
    assert clip_grad_norm_(param, 1) == 5
    torch.testing.assert_close(param.grad.full_tensor(), torch.tensor([0.6, 0.8]))


@pytest.mark.backends("shm", "double-nccl")
@on_ranks(4)
def test_nan_and_infinity_on_one_rank_reach_all(rank, world):
    pair = Pair([*sharded(mesh=mesh_of(2, 2, names=("replicas", "shards"))), plain(3)])
    for order, index in (2, 1), (2, 0), (1, 5), (math.inf, 2):
        for value in math.nan, math.inf:
            pair.draw_gradients()
            if rank == 3:
                local(pair.params[index].grad).view(-1)[0] = value
            before = local(pair.params[4].grad).clone()
            with pytest.raises(RuntimeError, match="non-finite"):
                clip_grad_norm_(pair.params, 1, order, error_if_nonfinite=True)
            after = local(pair.params[4].grad)
            assert torch.equal(after, before)
            assert repr(clip_grad_norm_(pair.params, 1, order).item()) == repr(value)
            assert (after.isnan() if math.isnan(value) else after == 0).all()


@on_ranks(2)
def test_a_rank_without_gradients_takes_part(rank, world):
    params = sharded(FP64, shapes=[(4,)])
    assert clip_grad_norm_(params, 1) == 0
    if rank == 1:
        params[0].grad = DTensor.from_local(
            torch.tensor([3, 4.0], dtype=FP64), mesh_of(2), [Shard(0)]
        )
    for order, want in (2, 5), (math.inf, 4), (-math.inf, 3), (0, 1):
        norm = clip_grad_norm_(params, 10, order)
        assert norm == want and norm.dtype == FP64


@on_ranks(2)
def test_plain_gradients_that_differ_between_ranks_count_by_their_mean_square(rank, world):
    own, sometimes = plain(1), plain(1)
    own.grad = torch.tensor([1.0 if rank else 5.0])
    sometimes.grad = torch.tensor([24.0]).sqrt() if rank else None
    torch.testing.assert_close(clip_grad_norm_([own, sometimes, *sharded()], 1), torch.tensor(5.0))
    torch.testing.assert_close(own.grad, torch.tensor([0.2 if rank else 1.0]))


@on_ranks(2)
def test_gradients_are_written_only_if_they_need_clipping(rank, world):
    pair = Pair([*sharded(), plain(3)])
    pair.draw_gradients()
    grads = [tensor for param in pair.params for tensor in (param.grad, local(param.grad))]
    before = [grad._version for grad in grads]
    for max_norm in 1000, math.inf:
        check_clipping(pair, max_norm=max_norm)
    assert [grad._version for grad in grads] == before
    check_clipping(pair)
    assert all(grad._version > old for grad, old in zip(grads, before, strict=True))


@pytest.mark.backends("shm", "c10d", "double-nccl", "cuda")
@on_ranks(2)
def test_a_training_loop_with_an_ignored_layer_follows_the_whole_model(rank, world):
    def build():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(8, 11), nn.LayerNorm(11), nn.Linear(11, 1)).double()

    model, whole = build(), build()
    fsdpc.fully_shard(model[0])
    fsdpc.fully_shard(model, ignored_params=set(model[1].parameters()))
    ours = model, clip_grad_norm_, fsdpc.optim.AdamW(model.parameters())
    torchs = whole, nn.utils.clip_grad_norm_, torch.optim.AdamW(whole.parameters())
    for index in range(3):
        norms = []
        for net, clip, optimizer in ours, torchs:
            net(batch(0, index, dtype=FP64)).square().mean().backward()
            norms.append(clip(net.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(*norms, rtol=1e-12, atol=0)


@pytest.mark.backends("double-nccl")
@on_ranks(2)
def test_it_costs_one_all_reduce(rank, world):
    pair = Pair([*sharded(), *sharded(BF16), plain(3)])
    pair.draw_gradients()
    with backends.gpu.journal() as entries:
        clip_grad_norm_(pair.params, 1)
    assert [entry.what for entry in entries if entry.kind == "collective"] == ["all-reduce"]


def test_plain_gradients_need_no_process_group_and_may_lie_anyhow():
    params = [plain(3, 4), plain(5), plain(2, dtype=torch.complex64), plain(3, 2)]
    params[0].grad = torch.randn(4, 3).T
    params[1].grad = torch.randn(10)[::2]
    params[2].grad = torch.randn(2, dtype=torch.complex64).conj()
    params[3].grad = torch.sparse_coo_tensor(
        [[1, 1]], torch.ones(2, 2), (3, 2), check_invariants=True
    )
    dense = [param.grad.to_dense().clone() for param in params]
    norm = clip_grad_norm_(params, 1)
    torch.testing.assert_close(norm, nn.utils.get_total_norm(dense))
    torch.testing.assert_close([p.grad.to_dense() for p in params], [g / norm for g in dense])


def test_gradients_whose_squares_overflow_fp32_are_still_clipped():
    param = plain(2)
    param.grad = torch.tensor([3e30, 4e30])
    torch.testing.assert_close(clip_grad_norm_(param, 5), torch.tensor(5e30))
    torch.testing.assert_close(param.grad, torch.tensor([3.0, 4.0]))


def test_bad_input_is_named():
    assert clip_grad_norm_([], 1) == 0
    with pytest.warns(UserWarning, match="nothing to clip"):
        clip_grad_norm_(nn.Tanh().parameters(), 1)
    with pytest.raises(TypeError, match="must be tensors, not tuple"):
        clip_grad_norm_(nn.Linear(1, 1).named_parameters(), 1)
    with pytest.raises(ValueError, match="max_norm must be 0 or more"):
        clip_grad_norm_([plain(1)], -1)


def check_stand_ins(stand_ins, shards):
    before = clip_grad_norm_(shards, math.inf)
    assert before > 1 and clip_grad_norm_(stand_ins, 0.5) == before
    assert clip_grad_norm_(shards, math.inf).item() == pytest.approx(0.5)


@on_ranks(2)
def test_parameters_that_are_kept_gathered_stand_for_their_shards(rank, world):
    model = fsdpc.fully_shard(nn.Linear(8, 4))
    model.set_reshard_after_backward(False)
    shards = list(model.parameters())
    model(batch(rank, 0)).sum().backward()
    assert not isinstance(model.weight, DTensor)
    check_stand_ins(model.parameters(), shards)


@on_ranks(2)
def test_parameters_listed_before_backward_stand_for_their_shards(rank, world):
    model = fsdpc.fully_shard(nn.Linear(8, 4))
    output, params = model(batch(rank, 0)), [model.weight, model.bias]
    output.sum().backward()
    assert DTensor not in map(type, params)
    check_stand_ins(params, list(model.parameters()))


@on_ranks(2)
def test_whole_copies_stand_for_their_shards(rank, world):
    model = fsdpc.fully_shard(nn.Linear(8, 4))
    model(batch(rank, 0)).sum().backward()
    shards = list(model.parameters())
    with fsdpc.gathered(model):
        check_stand_ins(model.parameters(), shards)


@on_ranks(2)
def test_a_shard_that_two_units_have_gathered_counts_once(rank, world):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    for layer in model:
        fsdpc.fully_shard(layer).set_reshard_after_backward(False)
    shards = list(model.parameters())
    model(batch(rank, 0)).sum().backward()
    wholes = [param for layer in model for param in (layer.weight, layer.bias)]
    assert len(set(wholes)) > len(shards)
    check_stand_ins(wholes, shards)
