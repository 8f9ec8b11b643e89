"""How the ranks of fsdpc.flat find each other, and what happens when they do not."""

import os
import signal
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import FORK, in_group, in_processes

from fsdpc import flat
from fsdpc.flat import rendezvous


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)


def test_without_a_launcher_a_process_is_alone():
    group = flat.Group()
    assert (group.rank, group.world_size, group.all_reduce(2.5)) == (0, 1, 2.5)


def test_a_launchers_variables_are_enough_and_keep_two_jobs_apart():
    def check(index, name):
        job, rank = divmod(index, 2)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=name, MASTER_PORT=str(job))
        group = flat.Group()
        return group.rank, group.world_size, float(group.all_reduce(index))

    assert in_processes(check, 4) == [(0, 2, 1), (1, 2, 1), (0, 2, 5), (1, 2, 5)]


@pytest.mark.parametrize("late", [0, 2])
def test_ranks_arrive_in_any_order_reuse_a_name_and_leave_nothing_open(late):
    def check(rank, name):
        time.sleep(0.1 * (rank == late))
        before = os.listdir("/proc/self/fd")
        groups = [flat.Group(rank, 3, name=name) for _ in range(5)]
        mine = np.full((2, 2), rank + 1.0)
        assert all((group.all_reduce(mine) == 6).all() for group in groups)
        assert (mine == rank + 1).all()
        assert groups[0].all_reduce((np.arange(9) < rank).sum()) == 3
        del groups
        assert os.listdir("/proc/self/fd") == before

    in_processes(check, 3)


def test_ranks_may_be_threads():
    name = str(uuid.uuid4())
    with ThreadPoolExecutor(2) as pool:
        sums = pool.map(lambda r: flat.Group(r, 2, name=name, timeout=30).all_reduce(r + 1), [0, 1])
        assert list(sums) == [3, 3]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_comes_is_named(rank):
    with pytest.raises(RuntimeError, match=f"after 0.05 s waiting for rank {1 - rank} to join"):
        flat.Group(rank, 2, name=str(uuid.uuid4()), timeout=0.05)


def test_those_who_came_learn_who_did_not():
    def check(rank, name):
        with pytest.raises(RuntimeError, match="waiting for rank 2, 3 to join"):
            flat.Group(rank, 4, name=name, timeout=20 if rank else 1)

    in_processes(check, 2)


@pytest.mark.parametrize(
    "places, message",
    [
        ([(0, 2), (1, 3)], "world_size is 2 on rank 0 but 3 on rank 1"),
        ([(0, 3), (1, 3), (1, 3)], "two processes are rank 1"),
    ],
)
def test_ranks_that_disagree_on_their_places_all_raise(places, message):
    def check(index, name):
        with pytest.raises(RuntimeError, match=message):
            flat.Group(*places[index], name=name, timeout=20)

    in_processes(check, len(places))


def test_a_name_that_is_taken_is_refused():
    name = str(uuid.uuid4())
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as first:
        first.bind(rendezvous.address_of(name))
        with pytest.raises(RuntimeError, match="two processes are rank 0"):
            flat.Group(0, 2, name=name)


@pytest.mark.parametrize(
    "wary, messages",
    [(0, ["waiting for rank 1 to join", "rank 0 died or left"]), (1, ["died", "another user"])],
)
def test_neither_end_talks_to_another_user(wary, messages):
    def check(rank, name):
        if rank == wary:
            real = rendezvous._user_of
            rendezvous._user_of = lambda link: real(link) + 1
        with pytest.raises(RuntimeError, match=messages[rank]):
            flat.Group(rank, 2, name=name, timeout=1 if rank == wary == 0 else 20)

    in_processes(check, 2)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_during_the_meeting_is_an_error(victim):
    def check(rank, name):
        if rank == victim:
            rendezvous.Meeting.exchange = die
        with pytest.raises(RuntimeError, match=f"rank {victim} died"):
            flat.Group(rank, 3, name=name, timeout=20)

    in_processes(check, 3, may_die=[victim])


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_later_is_an_error(victim):
    def check(group):
        unit = flat.Unit(group, {"w": 4})
        if group.rank == victim:
            die()
        with pytest.raises(RuntimeError, match=f"rank {victim} has died"):
            unit.reduce({"w": np.ones(4, "f")})
        assert unit.shards["w"].tolist() == [0, 0]

    in_group(check, 2, may_die=[victim])


def test_a_rank_that_has_left_is_an_error():
    def check(group):
        if group.rank == 0:
            with pytest.raises(RuntimeError, match="rank 1 has exited"):
                group.all_reduce(1.0)

    in_group(check, 2)


def test_a_rank_that_is_stuck_is_a_timeout():
    over = FORK.Event()

    def check(group):
        if group.rank == 0:
            with pytest.raises(RuntimeError, match="timed out after 2 s waiting for rank 1"):
                flat.Unit(group, {"w": 4}).gather()
            over.set()
        assert over.wait(30)

    in_group(check, 2, timeout=2)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_the_wait_for_a_meeting(rank):
    def check(_, name):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            flat.Group(rank, 2, name=name)

    in_processes(check, 1)


@pytest.mark.parametrize(
    "arguments, variables, error, message",
    [
        ({"rank": 0}, {}, TypeError, "pass rank and world_size as two ints, or neither"),
        ({"rank": 2, "world_size": 2}, {}, ValueError, "no rank 2 in a group of 2"),
        ({"rank": 0, "world_size": 2}, {}, ValueError, "the ranks need a name"),
        ({"rank": 0, "world_size": 10**6, "name": ""}, {}, ValueError, "and the limit is"),
        ({"name": 7}, {}, TypeError, "name must be a str"),
        ({"name": "job"}, {}, ValueError, r"\$RANK must be a whole number, but is unset"),
        ({"timeout": None}, {}, TypeError, "timeout must be a number"),
        ({"timeout": float("nan")}, {}, ValueError, "timeout must be positive and finite"),
        ({}, {"RANK": "0"}, ValueError, r"\$WORLD_SIZE must be a whole number, but is unset"),
        ({}, {"RANK": "x", "WORLD_SIZE": "2"}, ValueError, r"\$RANK .* but is 'x'"),
        (
            {},
            {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"},
            NotImplementedError,
            "works on one host",
        ),
        ({}, {"FSDPC_CPU_KERNELS": "mmx"}, ValueError, "FSDPC_CPU_KERNELS: .* no 'mmx' kernels"),
    ],
)
def test_bad_settings_are_refused(arguments, variables, error, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        flat.Group(**arguments)
