"""The ways to train that are timed. Each turns a whole fp32 model into a training step."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import fsdpc
from fsdpc._check.model import Transformer

Step = Callable[[Tensor], Tensor]  # takes a batch, returns its loss
Contender = Callable[[Transformer, torch.dtype, DeviceMesh], Step]

LEARNING_RATE = 3e-4


def adamw(params: Iterable[Tensor]) -> torch.optim.AdamW:
    return torch.optim.AdamW(params, lr=LEARNING_RATE, fused=True)


def flat_adamw(params: Iterable[Tensor]) -> torch.optim.AdamW:
    return fsdpc.optim.AdamW(params, lr=LEARNING_RATE)


def training_step(
    forward: Step, optimizer: torch.optim.Optimizer, clear: Callable[[], None]
) -> Step:
    def step(batch: Tensor) -> Tensor:
        loss = forward(batch)
        loss.backward()
        optimizer.step()
        clear()
        return loss

    return step


def baseline(model: Transformer, dtype: torch.dtype, mesh: DeviceMesh) -> Step:
    """The work that sharding cannot remove, with no communication, cast or copy.

    Forward and backward run on a whole model in the compute dtype. AdamW steps this rank's fp32
    share of each parameter, with gradients that are made once. Nothing joins the two, so this
    model does not learn.
    """
    rank, ranks = mesh.get_local_rank(), mesh.size()
    shares = [param.detach().tensor_split(ranks)[rank].clone() for param in model.parameters()]
    for share in shares:
        share.grad = 1e-3 * torch.randn_like(share)
    params = list(model.to(dtype).parameters())

    def clear() -> None:
        for param in params:
            param.grad = None

    return training_step(model, adamw(shares), clear)


def sharded(
    package: str,
    model: Transformer,
    dtype: torch.dtype,
    mesh: DeviceMesh,
    make_optimizer: Callable[[Iterable[Tensor]], torch.optim.AdamW] = adamw,
) -> Step:
    """One unit per block plus the root, with the package's defaults and an fp32 reduction."""
    fsdp = importlib.import_module(package)
    policy = fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = make_optimizer(model.parameters())
    return training_step(model, optimizer, optimizer.zero_grad)


CONTENDERS: dict[str, Contender] = {
    "baseline": baseline,
    "fsdpc": partial(sharded, "fsdpc"),
    "fsdpc-adamw": partial(sharded, "fsdpc", make_optimizer=flat_adamw),
    "fsdp2": partial(sharded, "torch.distributed.fsdp"),
}
