"""torch.compile of blocks, and of a whole sharded model."""

import warnings

import pytest
import torch
from language import LanguageModel, next_token_loss
from oracle import FP32_ROUNDING, Twins
from ranks import on_ranks
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint
from toys import MIXED

ORDERS = [
    "wrap-then-shard",
    "shard-then-wrap",
    "method-then-shard",
    "shard-then-method",
    "checkpoint-wrap-shard",
    "whole-model",
]


def compiled_twins(rank, world, order, compiler, **options):
    warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo hides it only from display
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
    twins = Twins(LanguageModel, rank, world)
    blocks = twins.model.blocks
    for i in range(len(blocks)):
        if order == "checkpoint-wrap-shard":
            blocks[i] = checkpoint_wrapper(blocks[i])
        if order in ("wrap-then-shard", "checkpoint-wrap-shard"):
            blocks[i] = torch.compile(blocks[i], backend=compiler, fullgraph=True)
        if order == "method-then-shard":
            blocks[i].compile(backend=compiler)
    twins.shard(*LanguageModel.UNITS, **options)
    for i in range(len(blocks)):
        if order == "shard-then-wrap":
            blocks[i] = torch.compile(blocks[i], backend=compiler)
        if order == "shard-then-method":
            blocks[i].compile(backend=compiler)
    if order == "whole-model":
        twins.model.compile(backend=compiler)
    names = [name for name, _ in twins.oracle.model.named_parameters()]
    twins.shards = dict(zip(names, twins.model.parameters(), strict=True))
    return twins


def evaluate(twins):
    with torch.no_grad():
        got = next_token_loss(twins.model, twins.rank, 99)
        want = next_token_loss(twins.oracle.replica(twins.rank), twins.rank, 99)
    torch.testing.assert_close(got, want)


@on_ranks(2)
@pytest.mark.parametrize("order", ORDERS)
def test_compiled_blocks_train_alike_and_compile_once(rank, world, order):
    counter = CompileCounterWithBackend("eager")
    twins = compiled_twins(rank, world, order, counter, mp_policy=MIXED)
    twins.train(next_token_loss, steps=1)
    graphs = counter.frame_count
    assert any("tanh" in graph.print_readable(False) for graph in counter.graphs)
    assert graphs == 1 or order == "whole-model"
    twins.train(next_token_loss, steps=2, microbatches=2)
    assert counter.frame_count == graphs
    evaluate(twins)
    twins.train(next_token_loss, steps=1)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("order", ORDERS[:4])
@pytest.mark.parametrize("reentrant", [True, False])
def test_compiled_units_can_be_recomputed(rank, world, order, reentrant):
    twins = compiled_twins(rank, world, order, "aot_eager")
    blocks = twins.model.blocks
    warnings.filterwarnings("ignore", "None of the inputs")  # in evaluation

    def forward(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    blocks.forward = forward
    train_to_rounding(twins)


@on_ranks(2, timeout=600)
@pytest.mark.parametrize(
    ("compiler", "order"),
    [
        ("aot_eager", "wrap-then-shard"),
        *(pytest.param("inductor", order, marks=pytest.mark.slow) for order in ORDERS),
    ],
)
def test_a_compiled_backward_reads_the_gathered_weights(rank, world, compiler, order):
    torch._inductor.config.compile_threads = 1
    train_to_rounding(compiled_twins(rank, world, order, compiler))


@on_ranks(2)
def test_compiled_autograd_is_refused_and_leaves_the_model_usable(rank, world):
    twins = compiled_twins(rank, world, None, None)
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = torch.compile(lambda loss: loss.backward(), backend="eager")
        with pytest.raises(NotImplementedError, match="compiled autograd"):
            backward(next_token_loss(twins.model, rank, 0))
    twins.train(next_token_loss, steps=1)


def train_to_rounding(twins):
    for index in range(3):
        next_token_loss(twins.model, twins.rank, index).backward()
        twins.oracle.backward(next_token_loss, index)
        twins.check_gradients(5 * FP32_ROUNDING)  # fused kernels round differently
        with torch.no_grad():
            for name, whole in twins.oracle.model.named_parameters():
                for p in whole, twins.shards[name]:
                    p.mul_(0.75).grad = None
        evaluate(twins)
