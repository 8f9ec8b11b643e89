"""The training stages: which recipes run, and on which transports."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import fsdpc
from fsdpc._check import memory
from fsdpc._check.machine import sum_and_spread
from fsdpc._check.oracle import judge
from fsdpc._check.rank import Rank, environment
from fsdpc._check.results import Figure, WrongValue
from fsdpc._check.training import Recipe, train
from fsdpc._comm.comm import comm_of

_PRECISIONS = {"fp32": Recipe(), "bf16": Recipe(torch.bfloat16)}
_TECHNIQUES = {
    "kept gathered": Recipe(reshard=False),
    "activation checkpointing": Recipe(checkpointed=True),
    "accumulation": Recipe(microbatches=3),
    "a user's stream": Recipe(user_stream=True),
    "offload": Recipe(offload=True),
    "out of memory": Recipe(out_of_memory=True),
}


def on_one_rank(rank: Rank) -> None:
    mesh = rank.join()
    for name, recipe in _PRECISIONS.items():
        with rank.case(name) as figures:
            figures += _prove(rank, mesh, recipe)
    if rank.on_card:
        with rank.case("a full card") as figures:
            _shard_on_a_full_card(rank, mesh)
            figures += _prove(rank, mesh, Recipe())


def on_all_ranks(rank: Rank) -> None:
    mesh = rank.join()
    with rank.case("the first gather") as figures:
        figures += _connect(rank, mesh)

    for way, (backend, settings) in _ways(rank).items():
        own = functools.cache(functools.partial(rank.new_mesh, backend))
        for name, recipe in _PRECISIONS.items():
            with rank.case(f"{way}, {name}") as figures, environment(settings):
                figures += _prove(rank, own(), recipe)

    for name, recipe in _TECHNIQUES.items():
        with rank.case(name) as figures:
            figures += _prove(rank, mesh, recipe)
    if rank.world >= 4 and rank.world % 2 == 0:
        with rank.case("two replicas") as figures:
            shape, names = (2, rank.world // 2), ("replicas", "shards")
            grid = init_device_mesh(rank.device.type, shape, mesh_dim_names=names)
            figures += _prove(rank, grid, Recipe())

    rank.note("in the last steps, which it leaves queued")
    train(rank, mesh, Recipe())


def _ways(rank: Rank) -> dict[str, tuple[str | None, dict[str, str]]]:
    """Each transport and kind of gather: its group's backend, if not the usual, and settings."""
    ways: dict[str, tuple[str | None, dict[str, str]]]
    ways = {"c10d": (None, {"FSDPC_TRANSPORT": "c10d"})}
    if rank.has_nccl:
        for gather in "direct", "packed":
            ways[f"nccl {gather}"] = None, {"FSDPC_TRANSPORT": "nccl", "FSDPC_GATHER": gather}
        if rank.on_one_host:  # across hosts, Gloo may need settings that NCCL's users lack
            ways["nccl on a Gloo group"] = "gloo", {"FSDPC_TRANSPORT": "nccl"}
    elif rank.on_one_host and not rank.on_card:
        for name, overlap in ("shm", "off"), ("shm with overlap", "on"):
            ways[name] = None, {"FSDPC_TRANSPORT": "shm", "FSDPC_SHM_OVERLAP": overlap}
    return ways


def _prove(rank: Rank, mesh: DeviceMesh, recipe: Recipe) -> list[Figure]:
    return [Figure("largest error", judge(rank, mesh, recipe, train(rank, mesh, recipe)))]


def _connect(rank: Rank, mesh: DeviceMesh) -> list[Figure]:
    """The default transport, and the card's memory that it takes beyond torch's communicator."""

    def outside_torch(moment: str) -> int:
        rank.module.synchronize()
        rank.meet(f"before measuring {moment}")  # the ranks may share a card
        taken = memory.outside_torch(rank.local_world) if rank.on_card else 0
        rank.meet(f"after measuring {moment}")
        return taken

    layer = fsdpc.fully_shard(nn.Linear(64, 64, device=rank.device), mesh=mesh)
    sum_and_spread(rank)  # NCCL takes much of its memory at the first collectives
    before = outside_torch("torch")
    layer.unshard()
    layer.reshard()
    added = outside_torch("fsdpc") - before
    assert dist.group.WORLD is not None
    figures = [Figure("transport", comm_of(dist.group.WORLD, rank.device).transport())]
    if rank.on_card:
        figures.append(Figure("memory added outside torch's allocator", added / 2**20, "MiB"))
    return figures


def _shard_on_a_full_card(rank: Rank, mesh: DeviceMesh) -> None:
    """The engine's own allocation must fail as torch's do. No block in the cache is this large."""
    layer = nn.Linear(8192, 16384, bias=False, device=rank.device)
    try:
        with memory.card_full():
            fsdpc.fully_shard(layer, mesh=mesh)
            layer(torch.zeros(1, 8192, device=rank.device))
    except torch.OutOfMemoryError:
        return
    raise WrongValue("a layer was sharded and gathered although the allocator had no memory")
