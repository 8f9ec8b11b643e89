"""The stages that are about the machine: what it has, and whether torch communicates on it."""

import os
import platform

import torch
import torch.distributed as dist

from fsdpc import _info
from fsdpc._check.rank import Rank
from fsdpc._check.results import Figure, WrongValue
from fsdpc._compat import groups


def describe(rank: Rank) -> None:
    with rank.case("host") as figures:
        figures.append(Figure("system", platform.platform()))
        figures.append(Figure("cores", len(os.sched_getaffinity(0))))
    with rank.case("software") as figures:
        info = _info.gather_info()
        figures += [Figure(name, version) for name, version in info["versions"].items() if version]
        figures.append(Figure("CPU kernels", info["instruction_set"]))
    for name in ("cuda", "nccl") if rank.on_card else ("shm", "c10d"):
        with rank.case(name) as figures:
            if name in info["unusable"]:
                raise OSError(info["unusable"][name])
            figures.append(Figure("usable:", info["usable"][name]))
    if not rank.on_card:
        with rank.case("cuda") as figures:
            figures.append(Figure("not checked:", info["unusable"].get("cuda", "--device is cpu")))


def communicate(rank: Rank) -> None:
    rank.join()
    with rank.case("all-reduce, all-gather and reduce-scatter"):
        sum_and_spread(rank)


def sum_and_spread(rank: Rank) -> None:
    """On the default group, with integers that fp32 sums exactly."""
    count = max((1 << 20) // rank.world, 1)
    values = (torch.arange(count * rank.world, device=rank.device) % 251).float()
    mine = values.view(rank.world, count)[rank.rank]
    total, gathered, scattered = values.clone(), torch.zeros_like(values), torch.zeros_like(mine)
    dist.all_reduce(total)
    groups.all_gather(gathered, mine.clone())
    groups.reduce_scatter(scattered, values.clone())
    for name, got, want in (
        ("all-reduce", total, rank.world * values),
        ("all-gather", gathered, values),
        ("reduce-scatter", scattered, rank.world * mine),
    ):
        if not torch.equal(got, want):
            raise WrongValue(f"torch's own {name} gave wrong values")
