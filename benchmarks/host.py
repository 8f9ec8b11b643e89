"""Compare the host's time per unit with FSDP2's. It is what limits a GPU on small steps.

    python -m benchmarks.host

One CPU rank runs units of nine tiny parameters, so there is nothing to compute and nobody to wait
for. Figures are microseconds per unit. They leave out the launch of collectives, which neither
library makes on one rank.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
from fsdpc._check.contenders import adamw, flat_adamw
from fsdpc._table import table


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for i in range(9):
            self.register_parameter(f"weight{i}", nn.Parameter(torch.ones(4, 4)))

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.parameters(recurse=False):
            x = x + weight
        return x


def stepper(units: int, shard: Any, make_optimizer: Any) -> Callable[[], list[float]]:
    model = nn.Sequential(*(Block() for _ in range(units)))
    for module in (*model, model) if shard else ():
        shard(module, mesh=init_device_mesh("cpu", (1,)))
    optimizer = make_optimizer(model.parameters())

    def step() -> list[float]:
        start = time.perf_counter()
        loss = model(torch.ones(4, 4)).sum()
        forward = time.perf_counter()
        loss.backward()
        backward = time.perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        end = time.perf_counter()
        return [forward - start, backward - forward, end - backward, end - start]

    return step


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--units", type=int, default=48, choices=range(1, 1001), metavar="1..1000")
    units = parser.parse_args().units
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    steps = {
        "unsharded, torch's AdamW": stepper(units, None, adamw),
        "fsdpc, its own AdamW": stepper(units, fsdpc.fully_shard, flat_adamw),
        "FSDP2, torch's AdamW": stepper(units, torch.distributed.fsdp.fully_shard, adamw),
    }
    turns = [[step() for step in steps.values()] for _ in range(33)][3:]
    rows = [["Microseconds per unit", "Forward", "Backward", "Optimizer", "All"]]
    for name, times in zip(steps, zip(*turns, strict=True), strict=True):
        medians = map(statistics.median, zip(*times, strict=True))
        rows.append([name, *(f"{1e6 * seconds / units:.0f}" for seconds in medians)])
    print(table(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
