"""Ctrl-C at any place in a step, and a signal's handler that saves the model."""

import contextlib
import itertools
import os
import signal
import sys
import time

import pytest
from oracle import assert_shard_of, batch_loss
from parts import nested, shows_shards
from ranks import on_ranks

import fsdpc

PACKAGE = os.path.dirname(fsdpc.__file__)


@contextlib.contextmanager
def signal_at(place, handler):
    """Python runs handlers as functions start and as C calls end. This counts those of fsdpc."""
    places, reached = itertools.count(), []

    def profile(frame, event, _):
        is_ours = event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE)
        if is_ours and next(places) == place:
            reached.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            print(place, *reached)
            handler()

    sys.setprofile(profile)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def interrupt():
    raise KeyboardInterrupt


def assert_is_the_state(state, twins):
    plain = twins.oracle.model.state_dict()
    assert list(state) == list(plain)
    for name, value in state.items():
        assert_shard_of(value, plain[name], name)


def at_each_place(stride, build, attempt):
    """`attempt(twins, place)` gets twins that have trained, and returns whether it got there."""
    sys.unraisablehook = lambda _: None  # Python drops what a finalizer raises
    for place in itertools.count(0, stride):
        twins = build()
        twins.train(steps=1)
        if not attempt(twins, place):
            assert place > 100
            return
        twins.train(steps=2)
        assert shows_shards(twins.model)


STRIDES = pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])


@STRIDES
@pytest.mark.parametrize("reshard", [None, False])
@on_ranks(1, timeout=600)
def test_zero_grad_is_enough_after_ctrl_c_anywhere_in_a_step(rank, world, reshard, stride):
    def attempt(twins, place):
        with signal_at(place, interrupt) as reached, contextlib.suppress(KeyboardInterrupt):
            batch_loss(twins.model, rank, 99).backward()
        if place % 2:
            assert_is_the_state(twins.model.state_dict(), twins)
        twins.model.zero_grad()
        return reached

    at_each_place(stride, lambda: nested(rank, world, reshard_after_forward=reshard), attempt)


@STRIDES
@on_ranks(1, timeout=600)
def test_a_handler_may_take_the_state_anywhere_in_a_step_which_then_goes_on(rank, world, stride):
    def attempt(twins, place):
        states = []
        with signal_at(place, lambda: states.append(twins.model.state_dict())):
            twins.backward()
        for state in states:
            assert_is_the_state(state, twins)
        return states

    at_each_place(stride, lambda: nested(rank, world), attempt)


@pytest.mark.backends("shm", "c10d")
@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks(2)
def test_a_handler_may_take_the_state_while_its_rank_waits(rank, world, phase, tmp_path):
    def save(*_):
        states.append(twins.model.state_dict())
        saved.touch()

    def fall_behind(*_):
        """Rank 1 goes on only once rank 0, which soon needs it, has saved."""
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        while rank == 1 and not saved.exists():
            time.sleep(0.01)

    twins, states, saved = nested(rank, world), [], tmp_path / "saved"
    twins.train(steps=1)
    signal.signal(signal.SIGALRM, save)
    if phase == "forward":
        twins.model.a.register_forward_hook(fall_behind)
    else:
        twins.model.b.register_full_backward_hook(fall_behind)
    twins.backward()
    assert len(states) == (rank == 0)
    for state in states:
        assert_is_the_state(state, twins)


@pytest.mark.backends("shm", "double-nccl", "double-packed")
@on_ranks(2, may_die={0}, timeout=20)
def test_a_rank_that_exits_with_a_gather_under_way_is_named(rank, world):
    def leave(*_):
        if rank == 0:
            os._exit(0)

    twins = nested(rank, world)
    twins.train(steps=2)
    twins.model.a.register_forward_hook(leave)
    with pytest.raises(RuntimeError, match="rank 0 has died or exited"):
        twins.backward()
