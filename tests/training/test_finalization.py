"""Ending a step's backwards by hand, as pipeline schedules do."""

import copy
import functools

import pytest
from meshes import mesh_of
from oracle import CloseTwins, Descent, Twins, batch_loss
from parts import Boom, boom
from ranks import on_ranks
from toys import MIXED, Stack, gathered_units

import fsdpc


def manual(rank, world, kind=Twins, **options):
    twins = kind(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED, **options)
    twins.model.set_manual_backward_finalization(True)
    return twins


def accumulate(twins, indices):
    """Backwards without sync. The oracle syncs in its last; the model has yet to."""
    twins.model.set_requires_gradient_sync(False)
    twins.model.set_reshard_after_backward(False)
    for index in indices:
        batch_loss(twins.model, twins.rank, index).backward()
        twins.oracle.expect(sync=index == indices[-1])
        twins.oracle.backward(batch_loss, index)
    twins.model.set_requires_gradient_sync(True)
    twins.model.set_reshard_after_backward(True)


def reductions(twins):
    return [unit.reductions for unit in fsdpc.report(twins.model, reset=True).units]


@on_ranks(2, 4)
@pytest.mark.parametrize("async_op", [False, True])
def test_finalizing_reduces_once_and_reshards(rank, world, async_op):
    twins = manual(rank, world, CloseTwins, mesh=mesh_of(replicas=world // 2, shards=2))
    for step in range(2):
        accumulate(twins, range(3 * step, 3 * step + 3))
        assert reductions(twins) == [0, 0, 0]
        assert all(shard.grad is None for shard in twins.shards.values())
        handle = twins.model.finalize_backward(async_op=async_op)
        assert isinstance(handle, fsdpc.GradientReductionHandle) if async_op else handle is None
        for _ in range(2 * async_op):
            handle.wait()
        twins.check_gradients()
        assert gathered_units(twins) == set()
        assert not twins.model.first._fsdpc_unit.has_copy
        assert reductions(twins) == [world // 2] * 3
        twins.step()


@on_ranks(2)
def test_finalizing_follows_the_settings_of_its_moment(rank, world):
    twins = manual(rank, world)
    twins.backward()  # with sync, which leaves nothing to reduce
    twins.model.finalize_backward()
    assert reductions(twins) == [1, 1, 1]
    twins.step()

    accumulate(twins, [1])
    twins.model.set_requires_gradient_sync(False)
    twins.model.set_reshard_after_backward(False)
    twins.model.finalize_backward()
    assert gathered_units(twins) == set(Stack.UNITS)
    assert reductions(twins) == [0, 0, 0]
    twins.model.set_requires_gradient_sync(True)
    twins.model.finalize_backward()
    twins.check_gradients()


@pytest.mark.backends("c10d", "double-nccl")
@on_ranks(2)
def test_another_model_may_run_while_a_handle_is_open(rank, world):
    first, second = manual(rank, world), Twins(Stack, rank, world).shard(*Stack.UNITS)
    accumulate(first, [0, 1])
    handle = first.model.finalize_backward(async_op=True)
    assert first.shards["head.weight"].grad is None  # the last reduction is under way
    second.train(steps=1)
    handle.wait()
    first.check_gradients()


@on_ranks(2)
def test_an_open_handle_must_be_waited_on_or_reset(rank, world):
    twins = manual(rank, world)
    model = twins.model
    accumulate(twins, [0])
    handle = model.finalize_backward(async_op=True)
    step = Descent(twins.shards.values()).step
    clip = functools.partial(fsdpc.clip_grad_norm_, list(model.parameters()), 1.0)
    for early in model.finalize_backward, step, clip, lambda: batch_loss(model, rank, 0):
        with pytest.raises(RuntimeError, match="still being reduced"):
            early()
    handle.wait()
    twins.check_gradients()
    twins.step()

    batch_loss(model, rank, 0).backward()
    handle = model.finalize_backward(async_op=True)
    model.reset_iter_state()
    with pytest.raises(RuntimeError, match="invalidated"):
        handle.wait()
    model.zero_grad()
    model.set_manual_backward_finalization(False)
    twins.train(steps=1)


@on_ranks(2)
def test_a_copy_is_finalized_by_hand_too(rank, world):
    model = copy.deepcopy(manual(rank, world).model)
    model.set_requires_gradient_sync(False)
    batch_loss(model, rank, 0).backward()
    model.set_requires_gradient_sync(True)
    model.finalize_backward()
    assert all(shard.grad is not None for shard in model.parameters())


@on_ranks(2)
def test_units_below_a_root_that_is_never_called_are_finalized_and_reset_apart(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    kept, dropped = twins.model.first, twins.model.second
    for stage in kept, dropped:  # the second runs while the first is being reduced
        stage.set_manual_backward_finalization(True)
        stage.set_requires_gradient_sync(False)
        batch_loss(stage, rank, 0).backward()
        stage.set_requires_gradient_sync(True)
        if stage is kept:
            handle = stage.finalize_backward(async_op=True)
    with pytest.raises(RuntimeError, match="of first are still being reduced"):
        batch_loss(kept, rank, 0)
    dropped.reset_iter_state()
    dropped.finalize_backward()
    dropped.set_manual_backward_finalization(False)
    handle.wait()
    twins.oracle.backward(lambda model, r, i: batch_loss(model.first, r, i), 0)
    twins.check_gradients()


@on_ranks(2)
def test_finalizing_out_of_turn_is_refused(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    model = twins.model
    assert model.finalize_backward() is None  # nothing has run
    model.finalize_backward(async_op=True).wait()
    twins.train(steps=1)
    with pytest.raises(RuntimeError, match="requires manual backward finalization"):
        model.finalize_backward()
    with pytest.raises(RuntimeError, match="on the root module, not on first"):
        model.first.set_manual_backward_finalization(True)
    model.set_manual_backward_finalization(True)
    twins.backward()
    with pytest.raises(RuntimeError, match="on the root module, not on first"):
        model.first.finalize_backward()
    with pytest.raises(RuntimeError, match="cannot change mode"):
        model.set_manual_backward_finalization(False)
    loss = batch_loss(model, rank, 0)
    loss.register_hook(lambda _: model.finalize_backward())
    with pytest.raises(RuntimeError, match="after backward completes"):
        loss.backward()


@on_ranks(2)
def test_a_finalization_that_fails_leaves_the_model_usable(rank, world):
    twins = manual(rank, world)
    twins.model.set_requires_gradient_sync(False)
    batch_loss(twins.model, rank, 0).backward()
    twins.model.set_requires_gradient_sync(True)
    hook = twins.shards["first.0.bias"].register_post_accumulate_grad_hook(boom)
    with pytest.raises(Boom):
        twins.model.finalize_backward()
    hook.remove()
    twins.model.reset_iter_state()
    twins.model.zero_grad()
    twins.model.set_manual_backward_finalization(False)
    twins.train(steps=1)
