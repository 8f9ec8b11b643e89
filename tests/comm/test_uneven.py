"""Ranks that do different work: the corners, and what is refused. See also test_random_routes."""

import contextlib
import datetime
import time

import backends
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from language import LanguageModel, tokens_of
from meshes import AllGather, ReduceScatter, mesh_of
from oracle import BF16, FP32_ROUNDING, CloseTwins, Descent, Twins, assert_same, batch, score
from ranks import on_ranks
from torch import nn
from toys import MIXED, Experts

import fsdpc

pytestmark = pytest.mark.backends("shm", "hosts", "double-nccl", "double-hosts")
on_the_cpu = pytest.mark.backends("shm", "hosts")

UNITS = (*(f"experts.{i}" for i in range(4)), "")
ALL = (0, 1, 2, 3)


def experts(rank, world, kind=Twins, build=Experts, **options):
    return kind(build, rank, world).shard(*UNITS, **options)


def picking(picks):
    """The loss for which each rank runs the experts `picks(rank)`."""
    return lambda model, rank, index: score(model(batch(rank, index), picks(rank)))


plain = picking(lambda rank: ALL)


def settle(twins):
    """Across hosts, the ranks follow a schedule after this."""
    twins.train(plain, steps=4)
    return twins


# ---- Training


@on_ranks(2)
def test_a_rank_may_skip_a_unit_in_a_steady_job_and_the_bits_are_those_of_a_zero(rank, world):
    twins = experts(rank, world, mp_policy=MIXED)
    for skipped in ALL[::3]:
        settle(twins).train(
            picking(lambda r, no=skipped: [i for i in ALL if r or i != no]), steps=1
        )
    twins.train(picking(lambda r: [] if r else ALL), steps=1)


@on_the_cpu
@on_ranks(2)
def test_a_unit_that_only_others_run_lends_its_present_weights(rank, world):
    twins = experts(rank, world)
    for step in range(3):
        twins.train(picking(lambda r: [r]), steps=1)
        state = {name: 0.5 * value for name, value in twins.model.state_dict().items()}
        twins.model.load_state_dict(state, assign=step == 0)
        twins.shards = dict(twins.model.named_parameters())
        for p in twins.oracle.model.parameters():
            p.data *= 0.5


@on_the_cpu
@on_ranks(2)
def test_an_optimizer_in_backward_waits_for_every_ranks_last_use(rank, world):
    twins = experts(rank, world, CloseTwins)

    def step(shard):
        (optimizer := Descent([shard])).step()
        optimizer.zero_grad()

    for shard in twins.shards.values():
        shard.register_post_accumulate_grad_hook(step)
    for index in range(7):
        loss = plain if 0 < index < 5 else picking(lambda r: [0, 1] + [0, 2] * r)
        loss(twins.model, rank, index).backward()
        twins.oracle.backward(loss, index)
        for p in twins.oracle.model.parameters():
            step(p)
        twins.check_parameters(4 * FP32_ROUNDING)


@on_the_cpu
@on_ranks(2)
def test_a_result_hook_sees_the_sum_once_on_every_rank(rank, world):
    twins, sums = experts(rank, world, CloseTwins), []
    twins.model.experts[0].set_all_reduce_hook(lambda flat: sums.append(flat.clone()))
    for picks in [0] * 3, []:
        twins.backward(picking(lambda r, picks=picks: picks if r else [0]))
        [seen] = sums
        got = twins.shards["experts.0.0.weight"].grad.to_local().flatten()
        assert_same(seen[: len(got)], got)
        twins.step()
        sums.clear()


@on_the_cpu
@on_ranks(2)
def test_each_rank_may_set_the_divide_factor_before_its_own_last_microbatch(rank, world):
    twins = experts(rank, world, CloseTwins)
    for index in range(1 - rank, 2):
        twins.model.set_requires_gradient_sync(index == 1)
        twins.model.experts[0].set_gradient_divide_factor(3.0 if index == 1 else None)
        plain(twins.model, rank, index).backward()
    twins.oracle.expect("experts.0", factor=3.0)
    for index in range(2):
        twins.oracle.backward(lambda m, r, i: (r or i) * plain(m, r, i), index)
    twins.check_gradients()


@on_the_cpu
@on_ranks(2)
def test_the_users_collectives_serve_too(rank, world):
    twins, gather = experts(rank, world), AllGather()
    twins.model.experts[0].set_custom_all_gather(gather)
    twins.model.experts[0].set_custom_reduce_scatter(ReduceScatter())
    twins.train(picking(lambda r: [r]), steps=1)
    assert len(gather.calls) == 2


@on_the_cpu
@on_ranks(2)
def test_a_gradient_of_no_fixed_dtype_has_one_on_the_ranks_that_serve(rank, world):
    model = Experts()
    model.experts[0][0].weight.grad_dtype = None
    options = {"mp_policy": fsdpc.MixedPrecisionPolicy(BF16), "mesh": mesh_of(r=2, s=1)}
    for name in UNITS:
        fsdpc.fully_shard(model.get_submodule(name), **options)
    score(model(batch(rank, 0), [rank])).backward()
    gradient = model.experts[0][0].weight.grad
    found = [None] * world
    dist.all_gather_object(found, gradient.to_local())
    assert gradient.dtype is BF16 and gradient.to_local().any()
    assert_same(*found)


class ReadsItsHead(Experts):
    def forward(self, x, picks):
        return F.linear(super().forward(x, picks), self.experts[3][0].weight)


@on_the_cpu
@on_ranks(2)
def test_all_may_read_a_whole_weight_after_different_units(rank, world):
    twins = experts(rank, world, CloseTwins, ReadsItsHead)
    twins.train(picking(lambda r: [0, 1, 2][r:]), steps=2)


@on_the_cpu
@on_ranks(2)
def test_replicas_that_begin_in_different_models_get_each_ones_own_values(rank, world):
    def layers_of(seed):
        torch.manual_seed(seed)
        return [nn.Linear(8, 8) for _ in range(4)]

    layers, first, mesh = layers_of(rank), layers_of(0), mesh_of(replicas=2, shards=1)
    for layer in layers:
        fsdpc.fully_shard(layer, mesh=mesh)
    for picks in (0, 1), (1, 2), (3, 3):
        if picks[0] == 3:  # it is only now initialised
            layers[3].weight.detach().to_local().fill_(rank)
            first[3].weight.detach().zero_()
        output = layers[picks[rank]](batch(rank, 0))
        assert_same(output, first[picks[rank]](batch(rank, 0)))
        output.sum().backward()


@pytest.mark.backends("shm")
@on_ranks(4)
def test_replicas_may_share_a_host_for_some_rows_and_not_for_others(rank, world):
    backends.place_on_hosts(3)
    twins = settle(experts(rank, world, CloseTwins, mesh=mesh_of(replicas=2, shards=2)))
    twins.train(picking(lambda r: ALL if r >= 2 else (0, 2, 1, 3)), steps=1)


@on_the_cpu
@on_ranks(2)
def test_a_rank_that_raises_after_its_last_unit_can_tell_the_others(rank, world):
    class Checks(Experts):
        def forward(self, x, picks):
            x = super().forward(x, picks)
            return x if x.isfinite().all() else 1 / 0

    twins = experts(rank, world, build=Checks)
    for _ in range(2):
        try:
            twins.model(batch(rank, 0) / rank, ALL)
            failures = torch.zeros(())
        except ZeroDivisionError:
            failures = torch.ones(())
        dist.all_reduce(failures)
        assert failures == 1
        settle(twins)


@on_the_cpu
@pytest.mark.parametrize("replicas", [1, 2])
@on_ranks(2)
def test_ranks_may_differentiate_by_the_input_unequally_often(rank, world, replicas):
    twins = experts(rank, world, CloseTwins, mesh=mesh_of(replicas=replicas, shards=2 // replicas))

    def loss(model, rank, index):
        x = batch(rank, index).requires_grad_()
        for _ in range(2 * rank):
            x = x + torch.autograd.grad(score(model(x, ALL)), x)[0]
        value = score(model(x, ALL))
        if rank == index % 2:
            value = value + score(torch.autograd.grad(value, x, create_graph=True)[0])
        return value

    settle(twins).train(loss, steps=2)


@on_the_cpu
@on_ranks(2)
def test_a_twin_that_is_built_later_may_first_run_on_one_rank(rank, world):
    def twin():
        plain = nn.Linear(8, 8)
        return plain(batch(0, 0)).detach(), fsdpc.fully_shard(plain)

    torch.manual_seed(0)
    twins = [twin()]
    twins[0][1](batch(0, 0)).sum().backward()
    twins.append(twin())
    want, model = twins[rank]
    assert_same(output := model(batch(0, 0)), want)
    output.sum().backward()


@on_the_cpu
@on_ranks(2)
def test_a_model_that_all_ranks_have_put_away_is_not_gathered(rank, world):
    teacher, student = (fsdpc.fully_shard(nn.Linear(8, 8)) for _ in range(2))
    for step in range(6):
        output = student(torch.ones(8))
        if step < 5:
            with torch.no_grad():
                teacher(output)
        else:
            teacher.to("meta")
        student.zero_grad()
        output.sum().backward()
    assert_same(student.bias.grad.to_local(), torch.ones(4))


@on_the_cpu
@on_ranks(2)
def test_a_rank_need_not_step_a_unit_of_which_it_has_no_rows(rank, world):
    twins = Twins(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), rank, world)
    model = twins.shard("1", "").model
    optimizer = Descent([p for p in model.parameters() if p.to_local().numel()])
    losses = []
    for _ in range(6):
        losses.append(score(model(batch(0, 0))) / 8)  # at the full rate, descent overshoots
        losses[-1].backward()
        twins.oracle.backward(lambda whole, *_: score(whole(batch(0, 0))) / 8, 0)
        for each in optimizer, Descent(twins.oracle.model.parameters()):
            each.step()
            each.zero_grad()
        twins.check_parameters()
    assert losses[-1] < losses[0]


# ---- join


@on_the_cpu
@on_ranks(2)
def test_join_may_be_nested_and_left_by_an_exception(rank, world):
    twins = experts(rank, world)
    with contextlib.suppress(StopIteration), fsdpc.join(twins.model), torch.no_grad():
        for index in range(3 * rank):
            with fsdpc.join(twins.model):
                want = plain(twins.oracle.replica(rank), rank, index)
                assert_same(plain(twins.model, rank, index), want)
        next(iter(range(rank)))
    dist.barrier()
    twins.train(plain, steps=1)


@on_ranks(3)
def test_ranks_generate_different_lengths_inside_join(rank, world):
    twins = Twins(LanguageModel, rank, world).shard(*LanguageModel.UNITS, mp_policy=MIXED)
    for turn in range(2):
        prompt, length = tokens_of(rank, turn), (rank + turn) % world * 3
        with fsdpc.join(twins.model):
            tokens = twins.model.generate(prompt, length)
        dist.barrier()
        assert_same(tokens, twins.oracle.replica(rank).generate(prompt, length))


@on_the_cpu
@on_ranks(2)
def test_inside_join_ranks_may_accumulate_any_number_of_batches(rank, world):
    twins = experts(rank, world, CloseTwins, reshard_after_forward=False)
    twins.model.set_requires_gradient_sync(False)
    with fsdpc.join(twins.model):
        for index in range(2 * rank):
            plain(twins.model, rank, index).backward()
    for index in range(2):
        twins.oracle.backward(lambda m, r, i: r * plain(m, r, i), index)
    for parameters in twins.shards.values(), twins.oracle.model.parameters():
        Descent(parameters).step()
    twins.check_parameters(FP32_ROUNDING)


@on_ranks(2)
def test_inside_join_a_step_that_a_rank_would_miss_is_refused_on_all(rank, world):
    twins = experts(rank, world)
    refusal = pytest.raises(RuntimeError, match="rank 1 is syncing gradients, but rank 0 has")
    with refusal, fsdpc.join(twins.model):
        twins.train(plain, steps=4 + rank)
    twins.check_parameters()
    twins.check_gradients()
    twins.backward(lambda model, rank, _: plain(model, rank, 9))


@pytest.mark.backends("shm")
@on_ranks(1)
def test_join_says_what_is_wrong_with_its_use(rank, world):
    with pytest.raises(ValueError, match="nothing in Linear is sharded"):
        fsdpc.join(nn.Linear(2, 2)).__enter__()
    model = experts(rank, world).model
    model.stem.register_forward_hook(lambda *_: fsdpc.join(model).__enter__())
    with pytest.raises(RuntimeError, match="cannot begin inside a forward"):
        plain(model, rank, 0)


# ---- What still raises


@pytest.mark.parametrize("skipped", ["step", "backward"])
@on_ranks(2)
def test_no_forward_mixes_old_and_new_weights(rank, world, skipped):
    twins = settle(experts(rank, world))
    with pytest.raises(RuntimeError, match="the number of optimizer steps is 5 on rank 0 but 4"):
        loss = plain(twins.model, rank, 0)
        if skipped == "step" or rank == 1:
            loss.backward()
        if rank == 0:
            Descent(twins.shards.values()).step()
        plain(twins.model, rank, 1)


@on_the_cpu
@on_ranks(2)
def test_nor_does_gathered_until_a_load_has_undone_the_steps(rank, world):
    twins = experts(rank, world)
    if rank == 0:
        Descent(twins.shards.values()).step()
    with pytest.raises(RuntimeError, match="number of optimizer steps"):
        fsdpc.gathered(twins.model).__enter__()
    twins.model.load_state_dict(twins.oracle.model.state_dict())
    twins.train(plain, steps=1)


@on_the_cpu
@pytest.mark.parametrize("then", ["training", "unshard", "another model"])
@on_ranks(2)
def test_nor_does_a_rank_that_has_gone_on_to_write_its_weights(rank, world, then):
    twins, other = settle(experts(rank, world)), experts(rank, world)
    with pytest.raises(RuntimeError, match="changed the model's weights while others still use"):
        with torch.no_grad():
            for index in range(1 + rank):
                plain(twins.model, rank, index)
            assert rank == 0
            for shard in twins.shards.values():
                shard.mul_(0.5)
        if then == "unshard":
            twins.model.experts[3].unshard()
        plain((twins if then == "training" else other).model, rank, 0)


@on_the_cpu
@on_ranks(2)
def test_nor_does_an_average_that_one_rank_has_updated_once_more(rank, world):
    twins, average = experts(rank, world), experts(rank, world)
    with pytest.raises(RuntimeError, match="changed the model's weights while others still use"):
        for index in range(2):
            with torch.no_grad():
                if not (rank and index):
                    plain(average.model, rank, index)
                for name, shard in average.shards.items():
                    shard.lerp_(twins.shards[name], 0.1)
            plain(twins.model, rank, index).backward()


@on_the_cpu
@on_ranks(2)
def test_ranks_that_do_the_same_work_may_write_to_their_own_rows_alone(rank, world):
    twins = settle(experts(rank, world))
    for _ in range(2):
        twins.backward(plain)
        if rank == 0:
            twins.shards["experts.1.0.bias"].detach().to_local().zero_()
        twins.oracle.model.experts[1][0].bias.detach()[:6].zero_()
        twins.backward(plain)
        twins.backward(picking(lambda r: [r]))


@on_the_cpu
@on_ranks(2)
def test_a_batch_that_one_rank_skips_after_its_forward_is_named_on_all(rank, world):
    twins = settle(experts(rank, world))
    with pytest.raises(RuntimeError, match="rank 1 has skipped a batch after its forward"):
        for index in range(2):
            loss = plain(twins.model, rank, index)
            if index == rank:
                loss.backward()


@on_the_cpu
@on_ranks(2)
def test_but_a_rank_may_add_up_more_forwards_for_one_backward(rank, world):
    twins = experts(rank, world, CloseTwins)
    twins.train(lambda m, r, i: sum(plain(m, r, i + 9 * n) for n in range(1 + 2 * r)), steps=2)


@on_the_cpu
@on_ranks(2)
def test_the_steps_of_a_later_unit_are_compared_too(rank, world):
    twins = settle(experts(rank, world))
    if rank == 0:
        Descent(twins.model.experts[2].parameters()).step()
    with pytest.raises(RuntimeError, match="of optimizer steps"):
        plain(twins.model, rank, 1)


@on_the_cpu
@on_ranks(2)
def test_a_unit_that_differs_is_named_though_one_rank_never_runs_it(rank, world):
    twins = experts(rank, world)
    twins.model.experts[2][0].bias.requires_grad_(rank == 0)
    with pytest.raises(RuntimeError, match=r"requires_grad of experts.2.0.bias is True on rank 0"):
        twins.model(batch(rank, 0), [2] * rank)


@on_the_cpu
@on_ranks(2)
def test_a_model_that_one_rank_lacks_is_named_on_both(rank, world):
    twins = experts(rank, world)
    twins.train(plain, steps=1)
    with pytest.raises(RuntimeError, match=r"diverged.* rank 1 is at the gather .* of Linear"):
        if rank == 1:
            fsdpc.fully_shard(nn.Linear(8, 8))(batch(rank, 0))
        plain(twins.model, rank, 0).backward()


@on_the_cpu
@on_ranks(2)
def test_a_backward_that_fails_on_one_rank_cannot_be_tried_again_alone(rank, world):
    twins = experts(rank, world)

    def fail(gradient):
        raise ZeroDivisionError

    def mark(module, args, output):
        output.register_hook(fail)

    with pytest.raises(RuntimeError, match="a backward has failed on rank 1 but not on rank 0"):
        if rank == 1:
            with (
                pytest.raises(ZeroDivisionError),
                twins.model.experts[1].register_forward_hook(mark),
            ):
                plain(twins.model, rank, 0).backward()
        plain(twins.model, rank, 0).backward()
    twins.model.zero_grad()
    twins.train(plain, steps=1)


@on_the_cpu
@on_ranks(2)
def test_a_rank_that_is_stuck_in_its_own_collective_gives_a_timeout_with_the_unit(rank, world):
    twins, other = experts(rank, world), dist.new_group()
    twins.train(plain, steps=1)
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
    if rank == 1:
        twins.model.stem.register_forward_hook(lambda *_: [dist.barrier(other), 1 / 0])
    began = time.monotonic()
    with pytest.raises(
        ZeroDivisionError if rank else RuntimeError,
        match="division" if rank else r"experts\.\d: gather for forward: .*timed out",
    ):
        plain(twins.model, rank, 0)
    if rank == 0:
        assert time.monotonic() - began >= 1
        dist.barrier(other)
