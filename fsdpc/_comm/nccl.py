"""The nccl transport's communicator: whose it is, and what happens when it ends."""

import atexit
import functools
import os
import sys

import torch.distributed as dist

from fsdpc import _C
from fsdpc._comm.c10d import Peers
from fsdpc._compat import nccl

# How long an exit waits for collectives that are still queued. The process may be exiting because
# the job has failed, so this is far less than a process group's timeout.
EXIT_SECONDS = 30.0

# Each lasts until its process group ends, so that a model's last launches are waited for even if
# the model is gone.
_connected: dict[Peers, _C.Comm] = {}


def connect(core: _C.Comm, peers: Peers, library: str, direct: bool, insist: bool) -> bool:
    """Collective. Returns whether it has connected; raises OSError if a rank cannot load NCCL.

    Unless the user insists on NCCL, no second communicator is made beside one of torch's.
    """
    group, device = peers.group, peers.device
    borrowed = nccl.borrow(group, device, library)
    may_own = insist or bool(os.environ.get("FSDPC_NCCL_LIBRARY")) or nccl.has_none(group, device)
    answers = peers.exchange(_C.SETUP_LANE, bytes([borrowed is not None, may_own]), True)
    all_borrow, all_may_own = all(answers[0::2]), all(answers[1::2])
    if not all_borrow and not all_may_own:
        return False
    core.connect_nccl(library, direct, borrowed if all_borrow else None)
    _connected[peers] = core
    _watch_for_the_end()
    return True


@functools.cache
def _watch_for_the_end() -> None:
    nccl.call_before_a_group_ends(_end_group)
    atexit.register(_exit)


def _end_group(group: dist.ProcessGroup, orderly: bool) -> None:
    for peers, core in list(_connected.items()):
        if peers.is_of(group):
            if orderly:
                core.drain(peers.timeout())
            core.let_go(orderly)
            del _connected[peers]


def _exit() -> None:
    for core in list(_connected.values()):
        try:
            core.drain(EXIT_SECONDS)
        except RuntimeError as error:
            print(f"fsdpc: exiting although {error}", file=sys.stderr)
            core.let_go(False)  # torch will free the communicator under the watchdog's eyes
