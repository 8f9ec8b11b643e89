"""One process of a stage. Its argument is an `Assignment` in JSON."""

import ctypes
import faulthandler
import json
import os
import pkgutil
import signal
import sys

import torch.distributed as dist

from fsdpc._check.processes import EXITING
from fsdpc._check.rank import Rank
from fsdpc._check.stages import STAGES, Assignment

_PR_SET_PDEATHSIG = 1


def main() -> None:
    assignment = Assignment(**json.loads(sys.argv[1]))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != assignment.parent:
        sys.exit("the check has ended")
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)

    rank = Rank(assignment)
    pkgutil.resolve_name(f"fsdpc._check.{STAGES[assignment.stage].function}")(rank)
    if dist.is_initialized():
        rank.note("in destroy_process_group")
        dist.destroy_process_group()
    rank.note(EXITING)


if __name__ == "__main__":
    main()
