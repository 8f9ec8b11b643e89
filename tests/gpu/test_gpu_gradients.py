"""On a GPU a reduction writes its results beside compute, while scripts may touch `.grad`."""

import copy
import io

import backends
import pytest
import torch
from oracle import BF16, FP16, FP32, CloseTwins, assert_same
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from fsdpc import MixedPrecisionPolicy, fully_shard

pytestmark = pytest.mark.backends("double-nccl", "double-c10d")
only_nccl = pytest.mark.backends("double-nccl")


def two_by_two():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))


def layers(count, **options):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))
    for module in *model, model:
        fully_shard(module, **options)
    return model


def in_backward_of(module, action):
    def hook_output(module, args, output):
        output.grad_fn.register_hook(lambda *_: action())

    module.register_forward_hook(hook_output, prepend=True)


@pytest.mark.parametrize("earlier_steps", [0, 1])
@on_ranks(2)
def test_a_gradient_that_is_assigned_during_its_reduction_is_added_to(rank, world, earlier_steps):
    model = layers(2)
    bias = model[1].bias
    for _ in range(earlier_steps):
        model(torch.ones(8)).sum().backward()
    in_backward_of(model[0], lambda: setattr(bias, "grad", torch.full_like(bias, 5)))
    model(torch.ones(8, requires_grad=True)).sum().backward()
    assert bias.grad.full_tensor().tolist() == [6.0] * 8


@on_ranks(2)
def test_a_penalty_on_the_shards_does_not_race_with_their_reduction(rank, world):
    model = layers(2)
    bias = model[1].bias
    with backends.gpu.watching_operators():
        for _ in range(2):
            penalty = 3 * bias.to_local().sum()
            (model(torch.ones(8, requires_grad=True)).sum() + penalty).backward()
    assert bias.grad.full_tensor().tolist() == [8.0] * 8


@on_ranks(4)
def test_reductions_that_a_failed_backward_leaves_open_change_nothing(rank, world):
    model = layers(4, mesh=two_by_two())
    model(torch.ones(8)).sum().backward()
    before = [p.grad.to_local().clone() for p in model.parameters()]
    in_backward_of(model[0], lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.ones(8)).sum().backward()
    model.reset_iter_state()
    assert_same([p.grad.to_local() for p in model.parameters()], before)


@on_ranks(2)
def test_a_gradient_can_be_saved_and_copied(rank, world):
    model, file = layers(1), io.BytesIO()
    model(torch.ones(8)).sum().backward()
    gradients = [p.grad for p in model.parameters()]
    torch.save(gradients, file)
    file.seek(0)
    for found in torch.load(file, weights_only=False), copy.deepcopy(gradients):
        assert [g.to_local().unique().tolist() for g in found] == [[1.0], [1.0]]


@on_ranks(4)
def test_replicas_may_run_unequal_numbers_of_microbatches(rank, world):
    model, count = fully_shard(nn.Linear(5, 7), mesh=two_by_two()), 2 if rank < 2 else 1
    for index in range(count):
        model.set_requires_all_reduce(index == count - 1)
        model(torch.ones(5)).sum().backward()
    assert [p.grad.full_tensor().unique().tolist() for p in model.parameters()] == [[1.5]] * 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        kinds = [((5, 3), FP32), ((1, 3), FP16), ((), FP32), ((3,), BF16)]
        self.common = nn.ParameterList(torch.ones(shape, dtype=dtype) for shape, dtype in kinds)
        self.common[3].grad_dtype = FP32
        self.rare = nn.Parameter(torch.ones(4))

    def forward(self, rank):
        total = sum(p.float().sum() for p in self.common) * (rank + 1)
        return total + 10 * self.rare.sum() if rank == 3 else total


@only_nccl
@pytest.mark.parametrize("reduce", [FP16, None], ids=str)
@on_ranks(4)
def test_replicas_sum_any_mix_of_dtypes_and_microbatches(rank, world, reduce):
    policy = MixedPrecisionPolicy(reduce_dtype=reduce)
    model = fully_shard(Mixed(), mesh=two_by_two(), mp_policy=policy)
    with backends.gpu.watching_operators():
        for factor, flags in (4, [1]), (4, [1, 1]), (4, [0, 1]), (2, [0, 1, 1]), (0.5, [1]):
            model.set_gradient_divide_factor(factor)
            model.zero_grad()
            for flag in flags:
                model.set_requires_all_reduce(bool(flag))
                model(rank).backward()
            for name, p in model.named_parameters():
                assert (p.grad.to_local() == 10 * len(flags) / factor).all(), (name, factor, flags)


def large_and_uneven():
    widths = [8, 523, 520, 523, 1]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    model[1].scale, model[1].unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(3))
    model[2].bias.requires_grad_(False)
    return model


@only_nccl
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["replicas", "neighbours"])
@on_ranks(4)
def test_large_uneven_shards_train_on_two_groups(rank, world, kind):
    options = {"mesh": two_by_two()} if kind == "replicas" else {"reshard_after_forward": 2}
    twins = CloseTwins(large_and_uneven, rank, world).shard("1", "2", "", **options)
    with backends.gpu.watching_operators():
        twins.backward()
        twins.backward()
        twins.step()
    twins.train(steps=1, microbatches=2, set_to_none=False)


@only_nccl
@pytest.mark.slow
@on_ranks(2)
def test_a_unit_that_is_mostly_staged_trains(rank, world):
    widths = [8, 2100, 2100, 2]
    twins = CloseTwins(lambda: nn.Sequential(*map(nn.Linear, widths, widths[1:])), rank, world)
    twins.shard("1", shard_placement_fn=lambda p: Shard(p.ndim - 1)).shard("").train(steps=2)
