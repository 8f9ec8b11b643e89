"""Before a transport carries a model, it gathers and reduces known values, with every kernel."""

import torch

from fsdpc import _C
from fsdpc._comm.c10d import Peers
from fsdpc._compat import groups
from fsdpc._compat.tensors import dtype_name, imported

# Master and compute dtype, and the columns.
_CASES = [
    (torch.float32, torch.bfloat16, 37),
    (torch.float64, torch.float16, 4099),
    (torch.bfloat16, torch.float64, 3),
    (torch.float16, torch.float32, 64),
]
_IN_PLACE = (torch.float32, torch.float32, 1 << 16)
_STEPS = ("gather", "gradient reduction", "all-reduce")


@groups.unobserved()
@torch.no_grad()
def check_transport(group: _C.Comm, peers: Peers) -> None:
    """Collective. If a result is wrong on any rank, every rank raises RuntimeError."""
    device, rank, world = peers.device, peers.rank, peers.world
    unit = _C.Bucket(group, "the self-check", None, None)
    unit.set_divisor(2.0)
    kinds = [*_CASES, _IN_PLACE] if group.gathers_in_place else _CASES
    # Small integers, so that every dtype holds them and their sums, in any order.
    rows = [world if columns % 2 == 0 else world + 1 for *_, columns in kinds]
    wholes = [
        (torch.arange(count * columns, dtype=torch.int32, device=device) % 29 - 14).view(
            count, columns
        )
        for count, (*_, columns) in zip(rows, kinds, strict=True)
    ]
    chunks = [-(-count // world) for count in rows]
    own = [whole[rank * n : (rank + 1) * n] for whole, n in zip(wholes, chunks, strict=True)]
    cases = list(zip(kinds, wholes, own, strict=True))

    nbytes, places = unit.plan(
        tuple(
            (f"value {i}", tuple(whole.shape), 0, dtype_name(master), dtype_name(compute), True)
            for i, ((master, compute, _), whole, _) in enumerate(cases)
        )
    )
    unit.adopt(tuple(mine.to(master) for (master, *_), _, mine in cases))
    flat = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    unit.gather(_C.GATHER_FOR_USER, flat)
    gathered = [
        torch.equal(flat[offset:].view(compute)[: whole.numel()], whole.to(compute).view(-1))
        for ((_, compute, _), whole, _), (offset, _) in zip(cases, places, strict=True)
    ]

    # The first rank gives 3 times the values and the last 1 time, so half the sum is twice them.
    weight = 3 * (rank == 0) + (rank == world - 1)
    gradients = tuple((weight * whole).to(torch.bfloat16) for whole in wholes)
    unit.start_reduction(gradients)
    totals = tuple(imported(x) for _, x in unit.finish_reduction((None,) * len(wholes)))
    unit.start_reduction(gradients)
    unit.finish_reduction(totals)
    reduced = [torch.equal(t, (4 * mine).to(t.dtype)) for t, mine in zip(totals, own, strict=True)]

    ones = torch.ones(1, dtype=torch.float32, device=device)
    group.all_reduce(ones)
    # The verdicts travel by the process group, since the transport may be what is wrong.
    verdict = bytes([all(gathered), all(reduced), ones.item() == world])
    verdicts = peers.exchange(_C.SETUP_LANE, verdict, True) if world > 1 else verdict
    if wrong := [step for i, step in enumerate(_STEPS) if not all(verdicts[i :: len(_STEPS)])]:
        raise RuntimeError(
            f"fsdpc's self-check got a wrong result from its {wrong[0]} on {device}, with the "
            f"{group.transport} transport. Try FSDPC_TRANSPORT=c10d, and report this with the "
            "output of `python -m fsdpc info`"
        )
