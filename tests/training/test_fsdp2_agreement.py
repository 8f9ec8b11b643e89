"""Where FSDP2 works, fsdpc gives the same results to rounding."""

import warnings

import pytest
import torch
import torch.distributed.fsdp
from oracle import BF16, FP16, FP32, FP32_ROUNDING, assert_same, batch_loss
from ranks import on_ranks
from toys import Stack, dtype_id

import fsdpc


def build(library, compute):
    torch.manual_seed(0)
    model = Stack()
    policy = library.MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=FP32)
    for unit in Stack.UNITS:
        library.fully_shard(model.get_submodule(unit), mp_policy=policy)
    return model


def train_step(model, optimizer, rank, indices):
    losses = []
    optimizer.zero_grad()
    for index in indices:
        model.set_requires_gradient_sync(index == indices[-1])
        losses.append(batch_loss(model, rank, index))
        losses[-1].backward()
    optimizer.step()
    return losses


def assert_close(ours, theirs, what):
    assert (ours.shape, ours.placements) == (theirs.shape, theirs.placements), what
    assert ours.to_local().shape == theirs.to_local().shape, what
    # Gloo sums the ranks in an order of its own.
    assert_same(ours.full_tensor(), theirs.full_tensor(), what, FP32_ROUNDING)


@on_ranks(1, 2, 3)
@pytest.mark.parametrize(
    ("compute", "microbatches"), [(None, 1), (BF16, 2), (FP16, 1)], ids=dtype_id
)
def test_training_agrees_with_fsdp2(rank, world, compute, microbatches):
    warnings.filterwarnings("ignore", module=r"torch\.")
    ours, theirs = models = [build(library, compute) for library in (fsdpc, torch.distributed.fsdp)]
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in models]
    for step in range(3):
        indices = range(step * microbatches, (step + 1) * microbatches)
        losses = [train_step(*pair, rank, indices) for pair in zip(models, optimizers, strict=True)]
        assert_same(*losses, "losses")
        for name, p in theirs.named_parameters():
            assert_close(ours.get_parameter(name).grad, p.grad, f"gradient of {name}")
            assert_close(ours.get_parameter(name), p, name)
        # Otherwise a last-bit difference could flip a 16-bit rounding in the next forward.
        ours.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    "field", ["param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs"]
)
def test_the_policy_has_the_defaults_of_fsdp2(field):
    ours, theirs = fsdpc.MixedPrecisionPolicy(), torch.distributed.fsdp.MixedPrecisionPolicy()
    assert getattr(ours, field) is getattr(theirs, field)
