"""A few steps of a small sharded model, recorded without making the host wait for the device."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

import fsdpc
from fsdpc._check.rank import Rank
from fsdpc._check.results import WrongValue

STEPS = 3  # the first learns the units' order, and the others prefetch
LEARNING_RATE = 3e-3  # at which a stale weight changes every gradient beyond the tolerance
DISTINCT_BATCHES = 8  # more ranks repeat them, so that the oracle's work stays bounded

_WIDTH, _FEATURES, _TOKENS = 256, 19, 16
_DELAY = {"cuda": 8192, "cpu": 8}  # the side of a matrix whose square keeps the device busy


@dataclass(frozen=True)
class Recipe:
    dtype: torch.dtype = torch.float32  # for compute; masters and the reduction are fp32
    reshard: bool = True
    checkpointed: bool = False
    microbatches: int = 1  # every second one is not reduced at once, starting with the first
    offload: bool = False
    user_stream: bool = False  # for the second step
    out_of_memory: bool = False  # before the second step, in a forward and in a backward


@dataclass(frozen=True)
class Step:
    """Copies of this rank's shards and their gradients, by name."""

    before: dict[str, Tensor]
    losses: list[Tensor]
    gradients: dict[str, Tensor]
    after: dict[str, Tensor]


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.up = nn.Linear(_WIDTH, hidden)
        self.down = nn.Linear(hidden, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.silu(self.up(self.norm(x))))


class Model(nn.Module):
    """Has weights that are large enough to be gathered in place, uneven shards and empty ones."""

    def __init__(self, world: int, checkpointed: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        large = 512 * min(world, 64)
        self.first = nn.Linear(_FEATURES, _WIDTH)
        self.blocks = nn.Sequential(*map(Block, (37, large, 64, large)))
        self.last = nn.Linear(_WIDTH, 1, bias=False)
        self.checkpointed = checkpointed

    def forward(self, batch: Tensor) -> Tensor:
        x = self.first(batch)
        for segment in self.blocks[:2], self.blocks[2:]:
            x = checkpoint(segment, x, use_reentrant=False) if self.checkpointed else segment(x)
        return F.mse_loss(self.last(x).float(), batch[:, :1].float())


def batch(rank: int, step: int, microbatch: int) -> Tensor:
    seed = (step * 100 + microbatch) * DISTINCT_BATCHES + rank % DISTINCT_BATCHES
    return torch.randn(_TOKENS, _FEATURES, generator=torch.Generator().manual_seed(seed))


def train(rank: Rank, mesh: DeviceMesh, recipe: Recipe) -> list[Step]:
    model: Any = Model(rank.world, recipe.checkpointed).to(rank.device)
    for module in (*model.blocks, model):
        fsdpc.fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=recipe.reshard,
            mp_policy=fsdpc.MixedPrecisionPolicy(recipe.dtype, reduce_dtype=torch.float32),
            offload_policy=fsdpc.CPUOffloadPolicy() if recipe.offload else fsdpc.OffloadPolicy(),
        )
    params = dict(model.named_parameters())
    optimizer = fsdpc.optim.AdamW(params.values(), lr=LEARNING_RATE)
    batches = [
        [batch(rank.rank, step, i).to(rank.device) for i in range(recipe.microbatches)]
        for step in range(STEPS)
    ]
    delay = torch.zeros((_DELAY[rank.device.type],) * 2, device=rank.device)

    def take_step(microbatches: list[Tensor]) -> Step:
        delay.mm(delay)  # the host and the other streams get ahead, so a missing wait shows
        before, losses = _copies(params), []
        for i, microbatch in enumerate(microbatches, 1):
            model.set_requires_gradient_sync(i % 2 == 0 or i == len(microbatches))
            loss = model(microbatch)
            loss.backward()
            losses.append(loss.detach())
        gradients = _copies({name: param.grad for name, param in params.items()})
        optimizer.step()
        optimizer.zero_grad()
        return Step(before, losses, gradients, _copies(params))

    steps = []
    for number, microbatches in enumerate(batches):
        if recipe.out_of_memory and number == 1:
            _run_out_of_memory(model, microbatches[0])
            optimizer.zero_grad()
        with _own_stream(rank) if recipe.user_stream and number == 1 else contextlib.nullcontext():
            steps.append(take_step(microbatches))
    return steps


@torch.no_grad()
def _copies(shards: dict[str, Any]) -> dict[str, Tensor]:
    if missing := [name for name, shard in shards.items() if shard is None]:
        raise WrongValue(f"{missing[0]} has no gradient")
    return {name: shard.to_local().clone() for name, shard in shards.items()}


@contextlib.contextmanager
def _own_stream(rank: Rank) -> Iterator[None]:
    usual, own = rank.module.current_stream(), rank.module.Stream()
    own.wait_stream(usual)
    with rank.module.stream(own):
        yield
    usual.wait_stream(own)


def _run_out_of_memory(model: Model, microbatch: Tensor) -> None:
    """Half way through each pass, where a prefetch and a reduction are under way."""

    def exhaust(tensor: Tensor) -> None:
        torch.empty(1 << 50, dtype=torch.uint8, device=tensor.device)

    def in_forward(module: nn.Module, inputs: Any, output: Tensor) -> None:
        exhaust(output)

    def in_backward(module: nn.Module, inputs: Any, output: Tensor) -> None:
        output.register_hook(exhaust)

    hooks: tuple[Callable[..., None], ...] = in_forward, in_backward
    for hook in hooks:
        with model.blocks[1].get_submodule("up").register_forward_hook(hook):
            try:
                model(microbatch).backward()
            except RuntimeError as error:
                if "memory" not in str(error):
                    raise
            else:
                raise WrongValue("an allocation that no device can meet raised no error")
