"""Train a unit that holds one bf16 and one fp32 gradient.

    torchrun --standalone --nproc-per-node 2 examples/mixed_grad_dtypes.py
    torchrun --standalone --nproc-per-node 2 examples/mixed_grad_dtypes.py --impl torch

The model moves one of its layers to fp32 for the length of a call, so that layer's gradient is
fp32 although the policy says bf16. fsdpc reduces the two gradients together. Up to torch 2.14,
FSDP2 stops in the first backward with "expects uniform gradient dtype". In torch 2.16 it goes on,
but that layer keeps computing with its first weights, which this script reports.
"""

import argparse
import importlib
import os
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

IMPLS = {"fsdpc": "fsdpc", "torch": "torch.distributed.fsdp"}
WIDTH = 128


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH, bias=False)
        self.second = nn.Linear(WIDTH, WIDTH, bias=False)
        self.used = torch.empty(0)  # the weights that `second` last computed with

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        self.second.to(torch.float32)
        y = self.second(x.float())
        self.used = self.second.weight.detach().clone()
        self.second.to(x.dtype)
        return y


def log(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(impl: str) -> None:
    fsdp = importlib.import_module(IMPLS[impl])
    torch.manual_seed(0)
    model = Model()
    fsdp.fully_shard(
        model,
        mesh=init_device_mesh("cpu", (dist.get_world_size(),)),
        mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
    )
    for name, layer in model.named_children():
        layer.register_full_backward_hook(
            lambda _layer, _grad_in, grad_out, name=name: log(  # type: ignore[misc]
                f"  backward of {name} runs in {grad_out[0].dtype}"
            )
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(32, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    target = torch.randn(32, WIDTH)
    for step in range(1, 6):
        present = cast(DTensor, model.second.weight.detach()).full_tensor().bfloat16().float()
        loss = F.mse_loss(model(x), target)
        log(f"step {step}  loss {loss.item():.4f}")
        if not torch.equal(model.used, present):
            log("  WRONG: second computed with the weights of an earlier step")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--impl", choices=IMPLS, default="fsdpc", help="whose fully_shard")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error(f"launch this with: torchrun --standalone --nproc-per-node 2 {__file__}")
    dist.init_process_group("gloo")
    try:
        train(args.impl)
        dist.barrier()  # with FSDP2, a rank that exits right after a collective may abort
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
