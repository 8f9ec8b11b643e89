"""The ways to train that are compared: those of `python -m fsdpc check`, and two more."""

import os

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fsdpc._check import contenders
from fsdpc._check.contenders import Contender, Step, adamw, sharded, training_step
from fsdpc._check.model import Transformer


def over_gloo(model: Transformer, dtype: torch.dtype, mesh: DeviceMesh) -> Step:
    """fsdpc on the transport that it uses across hosts, which is also FSDP2's."""
    os.environ["FSDPC_TRANSPORT"] = "c10d"
    return sharded("fsdpc", model, dtype, mesh)


def ddp(model: Transformer, dtype: torch.dtype, mesh: DeviceMesh) -> Step:
    """Whole fp32 parameters, gradients and optimizer on every rank; bf16 comes from autocast."""
    replica = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    forward: Step = replica
    if dtype != torch.float32:
        forward = torch.autocast(mesh.device_type, dtype)(replica)
    optimizer = adamw(model.parameters())
    return training_step(forward, optimizer, optimizer.zero_grad)


CONTENDERS: dict[str, Contender] = {**contenders.CONTENDERS, "fsdpc-c10d": over_gloo, "ddp": ddp}
