"""Ranks that disagree, die or stall: every rank is told, on every transport."""

import os
import re
import signal
import time
from datetime import timedelta

import backends
import pytest
import torch
import torch.distributed as dist
from oracle import BF16, FP16, FP32, FP64, assert_same, assert_shard_of
from ranks import on_ranks, run_ranks
from torch import nn

from fsdpc import MixedPrecisionPolicy, clip_grad_norm_, fully_shard

everywhere = pytest.mark.backends("shm", "c10d", "double-nccl")


def step(model):
    model(torch.ones(2, 4)).sum().backward()


def assert_a_new_model_trains():
    model = fully_shard(nn.Linear(4, 4))
    step(model)
    assert_shard_of(model.bias.grad, torch.full((4,), 2.0))


def with_policy(**dtypes):
    return fully_shard(nn.Linear(4, 4), mp_policy=MixedPrecisionPolicy(**dtypes))


def with_factor(factor):
    model = fully_shard(nn.Linear(4, 4))
    model.set_gradient_divide_factor(factor)
    return model


def blocks(count, sharded):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))
    for block in model[:sharded]:
        fully_shard(block)
    return fully_shard(model)


def changed_after_a_step(change):
    def build(odd):
        model = blocks(2, 2)
        step(model)
        if odd:
            change(model[1])
        return model

    return build


DIFFERENCES = {
    "Linear: param_dtype is bfloat16 on rank 0 but float16 on rank 2": lambda odd: with_policy(
        param_dtype=FP16 if odd else BF16
    ),
    "Linear: reduce_dtype is None on rank 0 but float32 on rank 2": lambda odd: with_policy(
        reduce_dtype=FP32 if odd else None
    ),
    "Linear: the gradient divide factor is 3 on rank 0 but 0.5 on rank 2": lambda odd: with_factor(
        0.5 if odd else None
    ),
    "Linear: the shape of weight is (4, 4) on rank 0 but (8, 2) on rank 2": lambda odd: fully_shard(
        nn.Linear(2, 8) if odd else nn.Linear(4, 4)
    ),
    "Linear: the dtype of weight is float32 on rank 0 but float64 on rank 2": lambda odd: (
        fully_shard(nn.Linear(4, 4, dtype=FP64 if odd else FP32))
    ),
    "Linear: the number of parameters is 1 on rank 0 but 2 on rank 2": lambda odd: fully_shard(
        nn.Linear(4, 4, bias=odd)
    ),
    "Linear: requires_grad of weight is True on rank 0 but False on rank 2": lambda odd: (
        fully_shard(nn.Linear(4, 4).requires_grad_(not odd))
    ),
    "the number of units is 2 on rank 0 but 3 on rank 2: Sequential": lambda odd: blocks(
        3, 1 + odd
    ),
    "the number of units is 3 on rank 0 but 2 on rank 2": lambda odd: blocks(2, 2 - odd),
    "the number of units is 3 on rank 0 but 4 on rank 2": lambda odd: blocks(2 + odd, 3),
    "1: requires_grad of 1.bias is True on rank 0 but False on rank 2": changed_after_a_step(
        lambda block: block.bias.requires_grad_(False)
    ),
    "1: the gradient divide factor is 3 on rank 0 but 7 on rank 2": changed_after_a_step(
        lambda block: block.set_gradient_divide_factor(7)
    ),
}


@everywhere
@on_ranks(3)
def test_every_rank_is_told_which_setting_differs(rank, world):
    for message, build in DIFFERENCES.items():
        model = build(rank == 2)
        with pytest.raises(RuntimeError, match=re.escape(message)):
            step(model)
        assert_a_new_model_trains()


@everywhere
@on_ranks(2)
def test_every_rank_is_told_where_each_was_if_one_needs_them_all(rank, world):
    model = blocks(2, 2)
    step(model)
    with pytest.raises(RuntimeError, match=r"rank 0 is at the all-reduce .* 1 is at the gather"):
        step(model) if rank else clip_grad_norm_(model.parameters(), 1.0)
    assert_a_new_model_trains()


@everywhere
@on_ranks(2)
def test_twin_models_are_told_apart_in_whatever_order_their_blocks_were_sharded(rank, world):
    torch.manual_seed(0)
    twins = [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2)]
    want = twins[rank](torch.ones(4))
    inner = [block for twin in twins for block in twin]
    for module in (*inner[:: 1 - 2 * rank], *twins):
        fully_shard(module)
    assert_same(twins[rank](torch.ones(4)), want)
    step(twins[rank])
    for twin in twins:
        assert_shard_of(twin[1].bias.grad, torch.ones(4))


def leave(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@everywhere
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_killed_rank_is_named_long_before_the_timeout(phase):
    def body(rank, world):
        model = blocks(3, 3)
        step(model)
        dist.barrier()
        if rank == 1 and phase == "forward":
            leave()
        loss = model(torch.ones(4)).sum() if phase == "backward" else None
        if phase == "backward":
            if backends.gpu:
                loss.item()  # the device has done its part of the gathers
            dist.barrier()
        if rank == 1:
            leave()
        with pytest.raises(RuntimeError, match=rf"\d: gather for {phase}: rank 1 has died"):
            step(model) if loss is None else loss.backward()

    run_ranks(body, 3, may_die={1}, timeout=30, pg_timeout=600)


@everywhere
@on_ranks(3)
def test_a_stalled_rank_is_named_at_the_process_groups_timeout(rank, world):
    model = blocks(1, 1)
    step(model)
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    if rank == 1:
        return
    began = time.monotonic()
    with pytest.raises(RuntimeError, match=r"0: gather .* timed out after 0.5 s .* rank 1"):
        step(model)
    assert time.monotonic() - began >= 0.5
