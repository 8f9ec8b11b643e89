"""Ranks that share no memory: they follow schedules, and vote over sockets of their own."""

import datetime
import os
import re
import signal
import socket
import time
import weakref

import backends
import pytest
import torch
import torch.distributed as dist
from oracle import BF16, FP32, Twins, assert_same, batch, batch_loss, score
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fsdpc import _C, MixedPrecisionPolicy, clip_grad_norm_, fully_shard
from fsdpc._comm.c10d import Fabric, Peers
from fsdpc._comm.comm import comm_of
from fsdpc._comm.wires import Wires

pytestmark = pytest.mark.backends("hosts", "double-hosts")
on_the_cpu = pytest.mark.backends("hosts")

MIXED = MixedPrecisionPolicy(BF16, FP32)
CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner, self.outer = nn.Linear(8, width), nn.Linear(width, 8)
        self.rare = nn.Parameter(torch.randn(8))

    def forward(self, x, use_rare=True):
        x = self.outer(self.inner(x).tanh())
        return x * self.rare if use_rare else x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for width in (11, 11, 5))
        self.head = nn.Linear(8, 3)

    def forward(self, x, order=(0, 1, 2), use_rare=True):
        for index in order:
            x = self.blocks[index](x, use_rare)
        return self.head(x)


def net(rank, world, policy=MIXED):
    return Twins(Net, rank, world).shard("blocks.0", "blocks.1", "blocks.2", "", mp_policy=policy)


def in_order(*order):
    return lambda model, rank, index: score(model(batch(rank, index), order))


def watch_exchanges():
    """A list that gains (lane, waited) for each exchange of the groups that are made from now."""
    seen = []

    def exchange(peers, lane, mine, wait, original=Peers.exchange):
        seen.append((lane, wait))
        return original(peers, lane, mine, wait)

    Peers.exchange = exchange
    return seen


# ---- Training


VOTE = _C.VOTE_LANE, True


@on_ranks(2)
def test_a_steady_step_votes_only_where_its_two_passes_begin_and_end(rank, world, backend):
    seen = watch_exchanges()
    twins = net(rank, world)
    for _ in range(2):
        twins.train(steps=1)
        assert seen.count(VOTE) > 4
        twins.train(steps=5)
        seen.clear()
        twins.train(steps=1)
        # CPU ranks add the terms themselves, and wait to learn their dtypes.
        dtypes = (_C.DTYPE_LANE, True) if backend.device == "cpu" else (_C.GRADIENT_LANE, False)
        assert set(seen) == {VOTE, dtypes}
        assert seen.count(VOTE) == 4
        twins.train(lambda model, r, index: in_order(r)(model, r, index), steps=1)
        seen.clear()


def without_a_root(rank, world):
    model = Net()
    for block in model.blocks:
        fully_shard(block)
    return model


def after_a_trial_on_one_rank(rank, world):
    if rank == 0:
        net(rank, world)
    return net(rank, world).model


def two_models_layer_by_layer(rank, world):
    class Both(nn.ModuleList):
        def forward(self, x):
            for first, second in zip(*(model.blocks for model in self), strict=True):
                x = first(x) + second(x)
            return x

    return Both(net(rank, world).model for _ in range(2))


@on_the_cpu
@pytest.mark.parametrize(
    "build, votes",
    [(without_a_root, 3), (after_a_trial_on_one_rank, 4), (two_models_layer_by_layer, 3)],
)
@on_ranks(2)
def test_nor_does_a_step_of_several_models_vote_more(rank, world, build, votes):
    seen = watch_exchanges()
    model = build(rank, world)
    for step in range(6):
        seen.clear()
        batch_loss(model, rank, step).backward()
        clip_grad_norm_([p for name, p in model.named_parameters() if "blocks" in name], 1.0)
    assert seen.count(VOTE) == votes
    for step in range(5):
        seen.clear()
        with torch.no_grad():
            batch_loss(model, rank, step)
    assert seen.count(VOTE) == votes - 2


@on_the_cpu
@on_ranks(2)
def test_collectives_overlap_compute_and_gradients_travel_as_they_arrive(rank, world):
    flying, sent = {}, {}

    def launch(fabric, collectives, original=Fabric.launch):
        waits = original(fabric, collectives)
        flying[id(waits)] = collectives[0][0]
        return waits

    def wait(fabric, waits, original=Fabric.wait):
        del flying[id(waits)]
        original(fabric, waits)

    def all_to_all(fabric, parts, received, original=Fabric.all_to_all):
        sent[policy] = parts.nbytes
        return original(fabric, parts, received)

    Fabric.launch, Fabric.wait, Fabric.all_to_all = launch, wait, all_to_all
    for policy in MIXED, MixedPrecisionPolicy(FP32, FP32):
        Twins(lambda: nn.Linear(8, 64, bias=False), rank, world).shard("", mp_policy=policy).train()
    assert list(sent.values()) == [8 * 64 * BF16.itemsize, 8 * 64 * FP32.itemsize]

    twins, during = net(rank, world), []
    twins.train(steps=1)

    def note(*_):
        during.append(set(flying.values()))

    def forward(x, use_rare, original=twins.model.blocks[1].forward):
        note()
        output = original(x, use_rare)
        output.grad_fn.register_hook(note)
        return output

    twins.model.blocks[1].forward = forward
    twins.backward()
    assert during == [{_C.PATTERN_ALL_GATHER}, {_C.PATTERN_ALL_GATHER, _C.PATTERN_ALL_TO_ALL}]
    assert not flying


@on_ranks(3)
def test_ranks_may_use_different_parameters(rank, world):
    def loss(model, rank, index):  # used by each rank alone, by none, then by all
        return score(model(batch(rank, index), use_rare=index % 5 in (rank, 4)))

    twins = net(rank, world)
    twins.train(loss, steps=5)
    twins.train(loss, steps=2, microbatches=3)


@on_ranks(2)
def test_the_schedule_may_change_on_all_ranks_at_once(rank, world):
    twins = net(rank, world)
    for microbatches in 1, 3, 1, 2:
        twins.train(steps=2, microbatches=microbatches)
        for mode in torch.no_grad, torch.inference_mode:
            want = twins.oracle.replica(rank)(batch(rank, 0)).detach()
            with mode():
                assert_same(twins.model(batch(rank, 0)), want)
    for order in (2, 1, 0), (2, 1, 0), (2, 1, 0), (0, 2), (1,), (0, 1, 2):
        twins.train(in_order(*order), steps=1)
    twins.model.set_gradient_divide_factor(3.0)
    twins.model.blocks[1].set_reshard_after_forward(False)
    twins.oracle.expect("", factor=3.0)
    twins.train(steps=2)


@on_ranks(2)
def test_no_schedule_reduces_a_unit_whose_sync_is_off(rank, world):
    twins = net(rank, world)
    twins.train(steps=5)
    twins.model.blocks[1].set_requires_gradient_sync(False)
    twins.oracle.expect("blocks.1", sync=False)
    for _ in range(2):
        twins.backward()


@on_the_cpu
@on_ranks(2)
def test_selective_checkpointing_does_not_see_the_exchanges(rank, world):
    seen = set()

    def save_nothing(context, operator, *args, **kwargs):
        seen.add(operator.namespace)
        return False

    def loss(model, rank, index):
        def contexts():
            return create_selective_checkpoint_contexts(save_nothing)

        x = batch(rank, index).requires_grad_()
        return score(checkpoint(model, x, use_reentrant=False, context_fn=contexts))

    net(rank, world).train(loss)
    assert seen == {"aten"}


@pytest.mark.backends("shm")
@on_ranks(4)
def test_shards_within_a_host_and_replicas_across_hosts(rank, world):
    backends.place_on_hosts(2)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    twins = Twins(Net, rank, world).shard("blocks.0", "blocks.1", "blocks.2", "", mesh=mesh)
    for index in range(5):

        def loss(model, rank, index):
            return score(model(batch(rank, index), use_rare=rank == index))

        twins.model.zero_grad()
        twins.oracle.model.zero_grad()
        loss(twins.model, rank, index).backward()
        twins.oracle.backward(loss, index)
        for name, p in twins.oracle.model.named_parameters():
            got = twins.shards[name].grad
            # The sum over the hosts comes second, so its order is not the oracle's.
            assert_same(None if got is None else got.full_tensor(), p.grad, name, tolerance=2e-6)
    shards, replicas = (comm_of(mesh.get_group(name), CPU).core for name in ("shards", "replicas"))
    assert (shards.transport, replicas.transport, replicas.is_nearby) == ("shm", "c10d", False)


# ---- Ranks that disagree, and are all asking


@on_ranks(2)
def test_other_settings_are_named_on_every_rank(rank, world):
    twins = net(rank, world, MixedPrecisionPolicy(torch.float16 if rank else BF16, FP32))
    with pytest.raises(RuntimeError, match="bfloat16 on rank 0 but float16 on rank 1"):
        twins.backward()


@on_the_cpu
@on_ranks(2)
def test_other_environments_are_named_on_every_rank(rank, world):
    if rank:
        del os.environ["FSDPC_TRANSPORT"]
    with pytest.raises(RuntimeError, match="FSDPC_TRANSPORT is c10d on rank 0 but unset on rank 1"):
        net(rank, world).backward()


@on_the_cpu
@on_ranks(2)
def test_an_interface_that_gloo_cannot_use_names_the_setting(rank, world):
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    with pytest.raises(RuntimeError, match=r"set GLOO_SOCKET_IFNAME .*missing0"):
        net(rank, world).backward()


@on_the_cpu
@on_ranks(2, 3, 5)
def test_every_rank_gets_all_ballots_in_order(rank, world):
    peers = Peers(dist.group.WORLD, CPU)
    peers.open_lanes()
    for size in 1, 7, 5 << 20:  # the last is more than a socket holds
        ballots = peers.exchange(_C.VOTE_LANE, bytes([rank]) * size, True)
        assert ballots == b"".join(bytes([r]) * size for r in range(world))


@on_the_cpu
@on_ranks(2)
def test_a_message_of_another_kind_is_never_taken_for_a_ballot(rank, world):
    peers = Peers(dist.group.WORLD, CPU)
    peers.open_lanes()
    with pytest.raises(RuntimeError, match=f"out of step with rank {1 - rank}"):
        peers.exchange(_C.DTYPE_LANE if rank else _C.VOTE_LANE, b"same size", True)
    dist.barrier()


@on_the_cpu
@on_ranks(2)
def test_a_connection_without_the_token_gets_no_wire(rank, world):
    peers = Peers(dist.group.WORLD, CPU)
    listener = socket.create_server(("127.0.0.1", 0))
    with listener, socket.create_connection(listener.getsockname()) as stray:
        stray.sendall(b"0" * 32 + b"\0")
        wires = Wires(rank, peers.names, listener, peers.exchange_text, 10)
        assert stray.recv(1) == b""
    assert wires.all_gather(0, bytes([rank]), peers.timeout) == b"\0\1"
    dist.barrier()


# ---- One rank cannot keep to the schedule


def change_a_setting(twins):
    twins.model.blocks[2].rare.requires_grad_(False)
    batch_loss(twins.model, twins.rank, 9).backward()


def stall(twins):
    """The rank stays alive until the other has finished."""


def die(twins):
    os.kill(os.getpid(), signal.SIGKILL)


def errors_after(departure, timeout):
    """What each rank raises if rank 1 calls `departure` where rank 0 takes one more step."""

    def train(rank, world):
        twins = net(rank, world)
        twins.train(steps=4)
        dist.barrier()
        # Rank 1 gives up first, or the other's second try would answer its question.
        seconds = timeout + (rank == 0 and not backends.gpu)
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=seconds))
        try:
            departure(twins) if rank else batch_loss(twins.model, rank, 9).backward()
        except RuntimeError as error:
            if not backends.gpu:
                with pytest.raises(RuntimeError, match=r"needs a new process group|no answer"):
                    batch_loss(twins.model, rank, 9)
                return str(error)
            os.write(2, f"{error}\n".encode())
        if backends.gpu:
            time.sleep(timeout + 1)  # the host is ahead of the device; the watchdog ends the rank
            os._exit(0)
        return "no error"

    return run_ranks(train, 2, timeout=30, may_die=(0, 1))


@on_the_cpu
def test_a_rank_with_other_settings_names_its_unit_and_no_rank_goes_on():
    follower, departer = errors_after(change_a_setting, timeout=2)
    assert re.match("blocks.2: gather for forward: no answer from the other", departer), departer
    assert re.match(r"blocks.\d: gather for .*timed out", follower), follower


@on_the_cpu
def test_a_stalled_rank_ends_the_step_by_the_timeout():
    error, _ = errors_after(stall, timeout=1)
    assert re.match(r"Net: gather for forward: no answer.*timed out.*timeout.*rank 1", error), error


@on_the_cpu
def test_a_killed_rank_ends_the_step_at_once():
    error, _ = errors_after(die, timeout=600)
    assert re.match(r"Net: gather for forward: .* the exchange with rank 1 failed", error), error


@on_the_cpu
@on_ranks(2, timeout=20)
def test_letting_go_of_a_group_does_not_wait_for_an_absent_rank(rank, world):
    peers = Peers(dist.group.WORLD, CPU)
    peers.open_lanes()
    if rank == 0:  # as a GPU's host does, which is ahead of its device
        peers.exchange(_C.GRADIENT_LANE, b"unanswered", False)
        gone = weakref.ref(peers)
        del peers
        assert gone() is None
    dist.barrier()


@pytest.mark.backends("double-hosts")
def test_on_gpus_a_departure_ends_the_job_and_names_a_unit(capfd):
    assert errors_after(change_a_setting, timeout=2) == [None, None]
    errors = capfd.readouterr().err
    assert re.search(r"fsdpc: rank 0: blocks.\d: gather for forward: ", errors), errors
    assert re.search(r"blocks.\d: gather for forward: no answer from the other ranks", errors)
