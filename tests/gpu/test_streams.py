"""The schedule on a GPU, as the doubles see it: waits, overlap, memory and launches."""

import collections
import threading

import backends
import pytest
import torch
from oracle import BF16, FP32, FP32_ROUNDING, Descent, Twins, assert_same, batch_loss
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from fsdpc import MixedPrecisionPolicy, fully_shard
from fsdpc._comm.c10d import Fabric

both_gathers = pytest.mark.backends("double-nccl", "double-packed")

SIDE = 1  # the stream of the shards' collectives
BLOCKS = 4
WIDTH = 512  # the least at which two ranks gather a weight straight into place
WEIGHT_BYTES = WIDTH * WIDTH * BF16.itemsize


class Mark(torch.autograd.Function):
    """Shows in the journal when a block computes."""

    @staticmethod
    def forward(ctx, x, index):
        ctx.index = index
        backends.gpu.mark(f"forward {index}")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        backends.gpu.mark(f"backward {ctx.index}")
        return gradient, None


class Block(nn.Linear):
    def __init__(self, index):
        super().__init__(WIDTH, WIDTH)
        self.index = index

    def forward(self, x):
        return Mark.apply(super().forward(x).tanh(), self.index)


def tower(rank, world):
    """Blocks that are units "1" to "4", and a small root."""

    def build():
        return nn.Sequential(nn.Linear(8, WIDTH), *map(Block, range(BLOCKS)), nn.Linear(WIDTH, 3))

    units = [str(index + 1) for index in range(BLOCKS)]
    return Twins(build, rank, world).shard(*units, "", mp_policy=MixedPrecisionPolicy(BF16, FP32))


def steady_step(rank, world):
    """The journal of a step after the first, which teaches the order of the units."""
    model = tower(rank, world).model
    optimizer = Descent(model.parameters())
    for index in range(2):
        with backends.gpu.journal() as journal:
            batch_loss(model, rank, index).backward()
            optimizer.step()
            optimizer.zero_grad()
    return journal


def select(journal, kind):
    return [entry for entry in journal if entry.kind == kind]


# ---- Waits


def unshard_across_streams(twins):
    """Starts a gather on a stream of the user's, and waits for it on the default one."""
    gpu, block = backends.gpu, twins.model[2]
    stream = gpu.new_stream()
    gpu.wait_stream(stream, None)
    with gpu.stream(stream):
        handle = block.unshard(async_op=True)
    handle.wait()
    assert_same(block.weight.detach(), twins.oracle.replica(0)[2].weight.detach())
    gpu.wait_stream(stream, None)
    block.reshard()


def use_every_wait(rank, world, ignored_wait=""):
    gpu = backends.gpu
    gpu.set(ignored_wait=ignored_wait)
    with gpu.journal() as journal, gpu.watching_operators():
        fully_shard(nn.Linear(WIDTH, WIDTH, bias=False))(torch.ones(WIDTH))  # it stages nothing
        twins = tower(rank, world)
        twins.train(steps=2)
        unshard_across_streams(twins)
        twins.model.set_gradient_divide_factor(3, recurse=True)
        batch_loss(twins.model, rank, 0).backward()
        Descent(twins.model.parameters()).step()
    return {entry.what for entry in select(journal, "wait")}


WAITS = [
    "pack after compute",
    "reduce-scatter after compute",
    "all-reduce after compute",
    "compute after all-gather",
    "compute after pack",  # which unpacks what an all-gather has staged
    "compute after sum",  # which divides what a reduce-scatter has summed
    "compute after reduce-scatter",
    "compute after all-reduce",
    "compute after compute",  # the stream that allocated a buffer, after another that used it
]


@pytest.mark.backends("double-nccl")
def test_the_list_of_waits_is_complete():
    assert run_ranks(use_every_wait, 2) == [set(WAITS)] * 2


@pytest.mark.backends("double-nccl")
@pytest.mark.parametrize("wait", WAITS)
def test_removing_any_wait_is_caught(wait):
    with pytest.raises(AssertionError, match=r"\n(race|early free): "):
        run_ranks(use_every_wait, 2, wait)


@pytest.mark.slow
@both_gathers
@pytest.mark.parametrize("timing", ["late", "early", "shuffled"])
@on_ranks(2)
def test_training_is_exact_whenever_collectives_run(rank, world, timing):
    backends.gpu.set(timing=timing)
    twins = tower(rank, world)
    with backends.gpu.watching_operators():
        twins.train(steps=2)
    twins.train(steps=1, microbatches=2)


@both_gathers
@on_ranks(2)
def test_steps_may_run_on_the_users_own_streams(rank, world):
    gpu, twins = backends.gpu, tower(rank, world)
    previous = None
    for stream in gpu.new_stream(), gpu.new_stream(), None:
        gpu.wait_stream(stream, previous)
        with gpu.stream(stream), gpu.journal() as journal:
            twins.train(steps=1)
            gpu.wait_stream(None, stream)
        assert len({entry.stream for entry in select(journal, "kernel")} - {SIDE}) == 1
        previous = stream


@both_gathers
@on_ranks(2)
def test_a_gather_may_be_awaited_on_another_stream(rank, world):
    twins = tower(rank, world)
    twins.train(steps=1)
    with backends.gpu.watching_operators():
        unshard_across_streams(twins)
    twins.train(steps=1)


class Boom(Exception):
    pass


def boom(*_):
    raise Boom


@both_gathers
@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
@on_ranks(2)
def test_an_exception_leaves_no_prefetch_or_reduction_open(rank, world, register):
    twins = tower(rank, world)
    twins.train(steps=1)
    with getattr(twins.model[2], register)(boom), pytest.raises(Boom):
        batch_loss(twins.model, rank, 99).backward()
    twins.model.zero_grad()
    twins.train(steps=1)


@both_gathers
@on_ranks(2)
def test_a_prefetch_that_guessed_wrong_is_dropped_safely(rank, world):
    def skipping(skipped):
        def forward(self, x):
            for index, layer in enumerate(self):
                x = x if index == skipped else layer(x)
            return x

        return forward

    twins = tower(rank, world)
    for skipped in None, 2, 4, None:
        nn.Sequential.forward = skipping(skipped)  # of the oracle's replicas too
        twins.train(steps=1)


# ---- Overlap


@both_gathers
@on_ranks(2)
def test_collectives_overlap_compute(rank, world):
    journal = steady_step(rank, world)

    def overlapping(name):
        """The collectives that are launched before a block computes, and may run beside it."""
        (mark,) = (entry for entry in select(journal, "mark") if entry.what == name)
        earlier = select(journal[: journal.index(mark)], "collective")
        return sorted(entry.what for entry in earlier if not entry.precedes(mark))

    assert [overlapping(f"forward {index}") for index in range(BLOCKS)] == [
        *[["all-gather"]] * (BLOCKS - 1),
        [],
    ]
    assert [overlapping(f"backward {index}") for index in reversed(range(BLOCKS))] == [
        ["all-gather"],
        *[["all-gather", "reduce-scatter"]] * (BLOCKS - 2),
        ["reduce-scatter"],
    ]
    streams = {kind: {e.stream for e in select(journal, kind)} for kind in ("kernel", "collective")}
    assert streams == {"kernel": {0, SIDE}, "collective": {SIDE}}


@both_gathers
@on_ranks(2)
def test_the_host_never_waits_for_the_device(rank, world):
    gpu, model = backends.gpu, tower(rank, world).model
    batch_loss(model, rank, 0).backward()
    gpu.set(hung="all-gather")  # so a host that waited for any later work would never return
    with gpu.journal() as journal, gpu.watching_operators() as operators:
        batch_loss(model, rank, 1).backward()
    assert len(select(journal, "collective")) > BLOCKS
    assert not select(journal, "host query")
    assert not operators.seen & {"_local_scalar_dense", "equal", "nonzero"}  # these synchronise


# ---- Launches and memory


@both_gathers
@on_ranks(2)
def test_each_job_of_a_unit_is_one_collective_launch_and_two_kernels_at_most(rank, world, backend):
    journal = steady_step(rank, world)
    gathers, reductions = 2 * BLOCKS + 1, BLOCKS + 1  # the root stays gathered
    launches = [*select(journal, "collective"), *select(journal, "kernel")]
    assert collections.Counter(entry.what for entry in launches) == {
        "all-gather": gathers,
        "pack": 2 * gathers,
        "reduce-scatter": reductions,
        "sum": reductions,
    }
    in_place = [e for e in select(journal, "gather into") if e.what.startswith("torch")]
    assert bool(in_place) == (backend.gather == "direct")


def count_alive(journal, blocks):
    """For each entry, how many of these blocks of memory are allocated."""
    alive, counts = set(), []
    for entry in journal:
        if entry.kind == "allocate" and entry.what in blocks:
            alive.add(entry.what)
        elif entry.kind == "free":
            alive.discard(entry.what)
        counts.append(len(alive))
    return counts


@both_gathers
@on_ranks(2)
def test_no_more_buffers_are_alive_than_in_fsdp2s_schedule(rank, world, backend):
    journal = steady_step(rank, world)
    large = [entry for entry in journal if entry.size > WEIGHT_BYTES]  # a weight and its bias
    staged = {entry.what for entry in select(large, "gather into")}
    results = {entry.what for entry in select(large, "reduce from")}
    copies = {
        entry.what
        for entry in select(large, "allocate")
        if entry.what.startswith("torch") and entry.size < 1.01 * WEIGHT_BYTES
    } - results
    assert len(copies) == 2 * BLOCKS
    gathered = count_alive(journal, staged | copies)
    turn = journal.index(select(journal, "mark")[BLOCKS - 1])
    assert max(gathered[:turn]) <= (3 if backend.gather == "packed" else 2)
    assert max(gathered[turn:]) <= 2
    inputs = count_alive(journal, {what for what in results if what.startswith("engine")})
    assert max(inputs) == 1
    assert count_alive(journal, {entry.what for entry in select(large, "allocate")})[-1] == 0


@pytest.mark.backends("double-nccl")
@on_ranks(2)
def test_models_share_one_communicator(rank, world):
    for _ in range(2):
        Twins(lambda: nn.Linear(8, 8), rank, world).shard("").train(steps=1)
    assert backends.gpu.communicators == 1


@pytest.mark.backends("double-nccl")
@on_ranks(4)
def test_the_replicas_all_reduce_holds_up_no_gather(rank, world):
    backends.place_on_hosts(2)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    twins = Twins(lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))), rank, world)
    twins.shard(*"12345", "", mesh=mesh)
    with backends.gpu.journal() as journal:
        for index in range(3):
            batch_loss(twins.model, rank, index).backward()
            twins.oracle.backward(batch_loss, index)
    launches = select(journal, "collective")[-17:]  # those of the last backward
    sums = [entry for entry in launches if entry.what == "all-reduce"]
    gathers = [entry for entry in launches[launches.index(sums[0]) :] if entry.what == "all-gather"]
    assert gathers and not any(sums[0].precedes(gather) for gather in gathers)
    for name, p in twins.oracle.model.named_parameters():
        # The sum over the replicas comes second, so its order is not the oracle's.
        assert_same(twins.shards[name].grad.full_tensor(), p.grad, name, tolerance=FP32_ROUNDING)


@pytest.mark.backends("double-nccl", "double-c10d")
@on_ranks(3)
def test_every_ranks_copy_of_a_scalar_gets_the_same_gradient(rank, world):
    # A reduce-scatter adds in another order for each rank, and these terms show the order.
    terms = torch.tensor([2.0**24, 1.0, -(2.0**24)])
    dtypes = (FP32, BF16)

    class Scales(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = nn.ParameterList(torch.ones((), dtype=dtype) for dtype in dtypes)
            self.weight = nn.Parameter(torch.ones(5))

        def forward(self, term):
            return (sum(self.scales) + 3 * self.weight.sum() / term) * term

    model = fully_shard(Scales())
    model(terms[rank]).backward()
    assert_same(model.weight.grad.full_tensor(), torch.full((5,), 3.0))
    mine = torch.stack([scale.grad.to_local().float() for scale in model.scales])
    copies = [torch.empty_like(mine) for _ in range(world)]
    torch.distributed.all_gather(copies, mine)
    assert_same(copies, [mine] * world)
    assert all(round(3 * value) in (0, 1) for value in mine.tolist())


@pytest.mark.backends("double-nccl")
@on_ranks(1)
def test_backward_runs_on_a_second_thread_as_on_a_card(rank, world):
    threads, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    for _ in range(2):
        x.exp().backward()
    assert threads[0] is threads[1] is not threading.current_thread()


@pytest.mark.backends("double-nccl", "double-c10d")
@on_ranks(1, 2)
def test_record_stream_protects_a_gradient(rank, world):
    gpu, twins = backends.gpu, tower(rank, world)
    twins.backward()
    reader = gpu.new_stream()
    gpu.wait_stream(reader, None)
    for gradient in (p.grad.to_local() for p in twins.shards.values()):
        with gpu.stream(reader):
            gpu.library.double_use(gradient.data_ptr(), gradient.nbytes, False, b"a logger")
        gpu.record_stream(gradient, reader)
    del gradient
    with gpu.journal() as journal:
        twins.model.zero_grad()  # the doubles would call that an early free
    assert len(select(journal, "free")) == BLOCKS + 1


@pytest.mark.backends("double-c10d")
@on_ranks(3)
def test_a_process_group_is_given_no_uninitialised_numbers_to_sum(rank, world):
    """Torch's NCCL backend traps on a NaN in them under TORCH_NCCL_NAN_CHECK=1."""
    seen = []

    def checked(launch):
        def check(self, collectives):
            for position, (pattern, data, received) in enumerate(collectives):
                parts = torch.from_dlpack(data)
                if parts.is_floating_point():
                    seen.append(bool(parts.isnan().any()))
                collectives[position] = pattern, parts, received
            return launch(self, collectives)

        return check

    Fabric.launch = checked(Fabric.launch)
    model = nn.Linear(7, 4)
    model.scale = nn.Parameter(torch.ones((), dtype=BF16))
    model.rare = nn.Parameter(torch.ones(2, 5))
    fully_shard(model, shard_placement_fn=lambda p: Shard(p.ndim - 1) if p.ndim else None)
    model(torch.ones(7)).sum().backward()
    assert seen and not any(seen)


@pytest.mark.backends("double-nccl")
@on_ranks(1)
def test_one_rank_needs_no_communicator(rank, world):
    tower(rank, world).train(steps=1)
    assert backends.gpu.communicators == 0
