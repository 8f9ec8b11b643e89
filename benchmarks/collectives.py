"""Compare the engine's gather and reduction with Gloo's collectives, on CPU ranks.

    python -m benchmarks.collectives

Figures are GB/s: the size of the whole fp32 tensor over the time of one collective. The engine's
include its checks between ranks, and the allocation of the reduced shard.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist

from benchmarks.sizes import LARGEST, size_label, sizes
from fsdpc import _C
from fsdpc._check.timing import Operation, median_seconds
from fsdpc._comm.comm import Comm, comm_of
from fsdpc._compat import groups
from fsdpc._table import table


def engine(ranks: Comm, whole: torch.Tensor, shard: torch.Tensor) -> tuple[Operation, Operation]:
    unit = _C.Bucket(ranks.core, "the benchmark", None, None)
    nbytes, _ = unit.plan((("weight", tuple(whole.shape), 0, "float32", None, True),))
    unit.set_divisor(ranks.world)
    unit.adopt((shard,))
    gathered = torch.zeros(nbytes, dtype=torch.uint8)

    def reduce() -> None:
        unit.start_reduction((whole,))
        unit.finish_reduction((None,))

    return lambda: unit.gather(_C.GATHER_FOR_FORWARD, gathered), reduce


def operations(transports: dict[str, Comm], nbytes: int) -> dict[str, Operation]:
    shard = torch.ones(nbytes // 4 // dist.get_world_size())
    whole = shard.repeat(dist.get_world_size())
    gathered, reduced = whole.clone(), shard.clone()
    pairs = {name: engine(ranks, whole, shard) for name, ranks in transports.items()}
    pairs["Gloo"] = (
        lambda: groups.all_gather(gathered, shard),
        lambda: groups.reduce_scatter(reduced, whole),
    )
    return {
        f"{kind}, {name}": pair[i]
        for i, kind in enumerate(("gather", "reduce"))
        for name, pair in pairs.items()
    }


def serve(rank: int, world: int, store: str, largest: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    transports = {}
    for name in ("shm", "c10d"):
        os.environ["FSDPC_TRANSPORT"] = name
        transports[name] = comm_of(dist.new_group(), torch.device("cpu"))
        transports[name].connect()
    rows = [["Size", *operations(transports, 4 * world)]]
    for nbytes in sizes(largest):
        repeats = min(50, max(1, (16 << 20) // nbytes))
        seconds = median_seconds(operations(transports, nbytes), repeats, dist.barrier)
        rows.append([size_label(nbytes), *(f"{nbytes / s / 1e9:.2f}" for s in seconds.values())])
    if rank == 0:
        print(f"GB/s on {world} ranks, one thread each\n\n{table(rows)}")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collectives", description=__doc__)
    parser.add_argument("--largest", type=int, default=LARGEST, help="size in bytes")
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 65), metavar="2..64")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            serve, (args.ranks, f"{folder}/store", args.largest), args.ranks
        )


if __name__ == "__main__":
    main()
