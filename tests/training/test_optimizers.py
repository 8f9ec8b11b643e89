"""Torch's optimizers and gradient clipping on the shards, and the life of `p.grad`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from oracle import FP32_ROUNDING, Twins, assert_same, assert_shard_of, batch_loss
from ranks import on_ranks
from scripts import scripted
from torch import nn
from torch.nn.utils import clip_grad_norm_
from toys import MIXED, Stack

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "Adam": functools.partial(torch.optim.Adam, lr=0.01, amsgrad=True),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1),
    "RMSprop": functools.partial(torch.optim.RMSprop, lr=0.01),
}


def train_with(twins, make_optimizer):
    optimizers = [make_optimizer(model.parameters()) for model in (twins.model, twins.oracle.model)]
    for _ in range(3):
        twins.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        # Torch's vector loops and their scalar tails round differently, and shards move the tails.
        twins.check_parameters(FP32_ROUNDING)
        for name, p in twins.oracle.model.named_parameters():
            p.data.copy_(twins.shards[name].detach().full_tensor())


@on_ranks(4)  # which leaves the last rank with none of the head's five rows
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, variant) for name in OPTIMIZERS for variant in ("loop", "foreach")),
        ("Adam", "fused"),
        ("AdamW", "fused"),
    ],
)
def test_an_optimizer_steps_the_shards_as_it_would_the_whole(rank, world, name, variant):
    options = {"foreach": False} if variant == "loop" else {variant: True}
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    train_with(twins, functools.partial(OPTIMIZERS[name], **options))


@on_ranks(4)
@pytest.mark.parametrize("foreach", [False, True], ids=["loop", "foreach"])
@pytest.mark.parametrize(
    "name", ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"]
)
def test_so_do_torchs_other_optimizers(rank, world, name, foreach):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    train_with(twins, functools.partial(getattr(torch.optim, name), lr=0.1, foreach=foreach))


@on_ranks(3)
def test_adafactor_clips_by_the_norm_of_the_whole_update(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    train_with(twins, functools.partial(torch.optim.Adafactor, lr=0.1))


class Normalising(torch.optim.SGD):
    """As LAMB's kin do, it takes the norm of its state as a number."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            fresh = torch.zeros_like(p, memory_format=torch.preserve_format)
            total = self.state[p].setdefault("total", fresh).add_(p.grad)
            p.sub_(total, alpha=0.1 / total.norm().item())


@scripted(mixed=False)
def test_the_norm_of_an_optimizers_state_is_the_whole_ones_also_after_a_load(job):
    model = job.stack()
    optimizer = Normalising(model.parameters())
    for _ in range(2):
        job.backward(job.loss(model))
        job.step(optimizer)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@on_ranks(3)
def test_muon_orthogonalises_whole_matrices(rank, world):
    twins = Twins(lambda: nn.Linear(8, 5, bias=False), rank, world).shard("")
    twins.backward()
    start, grad = twins.oracle.model.weight.detach().clone(), twins.oracle.model.weight.grad
    for model in twins.model, twins.oracle.model:
        torch.optim.Muon(model.parameters(), lr=1, weight_decay=0).step()
    exact = grad.double() / grad.norm()
    for _ in range(5):
        gram = exact @ exact.T
        exact = 3.4445 * exact + (2.0315 * gram @ gram - 4.775 * gram) @ exact
    # It iterates in bf16, so it is held to the error that it makes on a plain model.
    weights = twins.model.weight.detach().full_tensor(), twins.oracle.model.weight.detach()
    ours, plain = ((start - weight - exact).norm() / exact.norm() for weight in weights)
    assert ours < 2 * plain < 0.1


@on_ranks(3)
def test_lbfgs_works_with_a_closure_that_gives_the_mean_loss(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    plain = twins.oracle.model

    def sharded_loss():
        twins.model.zero_grad()
        (loss := batch_loss(twins.model, rank, 0)).backward()
        dist.all_reduce(total := loss.detach().clone())
        return total / world

    def plain_loss():
        plain.zero_grad()
        (loss := sum(batch_loss(plain, r, 0) for r in range(world)) / world).backward()
        return loss.detach()

    for model, loss in (twins.model, sharded_loss), (plain, plain_loss):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer.step(loss)
    twins.check_parameters(10 * FP32_ROUNDING)  # its steps are ratios of sums, in another order


@on_ranks(2)
@pytest.mark.parametrize("variant", ["foreach", "fused"])
def test_steps_that_skip_version_counters_reach_parameters_kept_whole(rank, world, variant):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, reshard_after_forward=False)
    twins.model.set_reshard_after_backward(False)
    train_with(twins, functools.partial(OPTIMIZERS["AdamW"], **{variant: True}))


@on_ranks(1, 3)
@pytest.mark.parametrize("foreach", [False, True], ids=["loop", "foreach"])
@pytest.mark.parametrize("norm_type", [2, torch.inf])
def test_clipping_uses_the_norm_of_the_whole_gradient(rank, world, norm_type, foreach):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    twins.backward()
    got, want = (
        clip_grad_norm_(model.parameters(), 0.01, norm_type, foreach=foreach)
        for model in (twins.model, twins.oracle.model)
    )
    assert want > 0.02
    # The norm is summed in another order.
    assert_same(got.full_tensor(), want, "norm", FP32_ROUNDING)
    twins.check_gradients(FP32_ROUNDING)


def as_array(grad):
    return grad.to_local().numpy()


@on_ranks(1, 2)
@pytest.mark.parametrize(
    "keep",
    [lambda grad: grad, lambda grad: grad.to_local()[1:], as_array],
    ids=["dtensor", "view", "numpy"],
)
def test_a_gradient_that_the_user_kept_never_changes(rank, world, keep, backend):
    if backend.device == "cuda" and keep is as_array:
        pytest.skip("an array cannot share a card's memory")

    def values(held):
        return torch.as_tensor(held.to_local() if hasattr(held, "to_local") else held).clone()

    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    kept, copies = [], []
    for _ in range(4):
        twins.backward()
        kept.append(keep(twins.shards["first.0.weight"].grad))
        copies.append(values(kept[-1]))
        twins.step()
    assert_same([values(held) for held in kept], copies, "kept gradients")
    assert not torch.equal(copies[0], copies[1])


@on_ranks(2)
def test_backward_adds_to_gradients_that_the_user_replaced_edited_or_dropped(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    twins.backward()
    dropped = twins.model.first[2].weight.grad
    dropped_whole = twins.oracle.model.first[2].weight.grad
    for model in twins.model, twins.oracle.model:
        layer = model.first[0]
        layer.weight.grad = 3 * layer.weight.grad
        layer.bias.grad.mul_(-2)
        model.first[2].weight.grad = None
    twins.backward()
    assert_shard_of(dropped, dropped_whole, "the dropped gradient")
    twins.step()
