"""The clean-up after a failed backward, when autograd's thread for a device does it.

That thread wakes the caller before it lets go of the backward. So it may clean up while the caller
goes on, or only when the caller is in its next backward.
"""

import copy
import threading

import pytest
from oracle import Descent, Twins, batch_loss
from parts import Boom, boom, shows_shards
from ranks import on_ranks
from toys import Stack

from fsdpc import _compat
from fsdpc._params.bucket import Bucket

USES = {
    "forward": lambda twins: batch_loss(twins.model, twins.rank, 0),
    "zero_grad": lambda twins: twins.model.zero_grad(),
    "reshard": lambda twins: twins.model.first.reshard(),
    "reset_iter_state": lambda twins: twins.model.reset_iter_state(),
    "state_dict": lambda twins: twins.model.second[0].state_dict(),
    "step": lambda twins: Descent(twins.shards.values()).step(),
    "deepcopy": lambda twins: copy.deepcopy(twins.model),
}


def fail_and_hold(twins, monkeypatch):
    """Fail a backward. Clearing the returned list is what the device's thread has yet to do."""
    held = []
    twins.train(steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(_compat, "call_at_end_of_backward", lambda end: held or held.append(end))
        hook = twins.model.second[1].register_full_backward_hook(boom)
        with pytest.raises(Boom):
            batch_loss(twins.model, twins.rank, 0).backward()
        hook.remove()
    assert held and not shows_shards(twins.model)
    return held


class Watched:
    """A lock that tells when a thread has to wait for it."""

    def __init__(self, lock, on_wait):
        self._lock, self._on_wait = lock, on_wait

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self._on_wait()
            self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


@on_ranks(1)
@pytest.mark.parametrize("use", USES)
def test_the_caller_waits_for_a_clean_up_that_is_under_way(rank, world, use, monkeypatch):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    held = fail_and_hold(twins, monkeypatch)
    began, go_on, order = threading.Event(), threading.Event(), []
    model = twins.model._fsdpc_unit.model
    model._cleaning = Watched(model._cleaning, go_on.set)

    def discard(bucket, also_unsynced, real=Bucket._discard):
        if threading.current_thread() is device:
            began.set()
            go_on.wait()
        real(bucket, also_unsynced)
        order.append("device" if threading.current_thread() is device else "caller")

    monkeypatch.setattr(Bucket, "_discard", discard)
    device = threading.Thread(target=held.clear)
    device.start()
    began.wait()
    try:
        USES[use](twins)
        assert order[:3] == ["device"] * 3
    finally:
        go_on.set()
        device.join()
    twins.model.zero_grad()
    twins.train(steps=1)


@on_ranks(1)
@pytest.mark.parametrize("use", [use for use in USES if use != "forward"])
def test_the_caller_cleans_up_if_the_device_has_yet_to(rank, world, use, monkeypatch):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    held = fail_and_hold(twins, monkeypatch)
    USES[use](twins)
    assert held and shows_shards(twins.model)


@on_ranks(1)
def test_a_late_clean_up_leaves_the_next_backward_alone(rank, world, monkeypatch):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    held = fail_and_hold(twins, monkeypatch)
    # The device's thread has this in hand from the moment that it begins to clean up.
    held.insert(0, twins.model._fsdpc_unit.model.backward)

    def let_go(*_):
        device = threading.Thread(target=held.pop)
        device.start()
        device.join()

    twins.model.second[1].register_full_backward_hook(let_go)
    twins.backward()
    assert len(held) == 1
