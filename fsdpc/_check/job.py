"""Who takes part: ranks that one command starts, or under torchrun one command for each rank."""

import datetime
import json
import os
from typing import Any

import torch
import torch.distributed as dist

from fsdpc._check.stages import Who

_MEETING = datetime.timedelta(seconds=120)  # for the commands to start on every host


class Job:
    """Making one is collective, and so are `exchange` and `leave`."""

    def __init__(self, device: str | None, ranks: int | None) -> None:
        cards = torch.cuda.device_count()  # which starts no CUDA context
        if dist.is_torchelastic_launched():
            if ranks:
                raise ValueError("under torchrun, give --nproc-per-node in place of --ranks")
            store, self._number, self.world = next(dist.rendezvous("env://", timeout=_MEETING))
            self._commands = self.world
            self.local_world = int(os.environ["LOCAL_WORLD_SIZE"])
            self.local_ranks = {self._number: int(os.environ["LOCAL_RANK"])}
            self.address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        else:
            store, self._number, self._commands = dist.HashStore(), 0, 1
            self.world = self.local_world = ranks or (2 if device == "cpu" else max(cards, 2))
            self.local_ranks = {rank: rank for rank in range(self.world)}
            self.address = ""  # the ranks meet in a file
        # Torchrun's store outlives a restart.
        self.key = f"fsdpc-check/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = dist.PrefixStore(self.key, store)

        hosts = self.exchange("hosts", [cards, self.local_world])
        self.device = device or ("cuda" if any(cards for cards, _ in hosts) else "cpu")
        if self.device == "cuda" and not all(cards for cards, _ in hosts):
            raise ValueError(
                f"torch {torch.__version__} finds no GPU{' on some hosts' * (self._commands > 1)}, "
                "so nothing was checked; `python -m fsdpc info` says why, and --device cpu checks "
                "the CPU"
            )
        self._cards = cards if self.device == "cuda" else 1
        self.shares_cards = self.device == "cuda" and any(ranks > cards for cards, ranks in hosts)

    @property
    def is_first(self) -> bool:
        return self._number == 0

    def ranks_for(self, who: Who) -> list[int]:
        """Those that this command starts."""
        return [
            rank
            for rank, local_rank in self.local_ranks.items()
            if who is Who.ALL or (rank == 0 if who is Who.FIRST else local_rank < self._cards)
        ]

    def exchange(self, topic: str, mine: Any, seconds: float = 0) -> list[Any]:
        """Every command's value. The others may take `seconds` longer than usual to bring it."""
        keys = [f"{topic}/{number}" for number in range(self._commands)]
        self._store.set(keys[self._number], json.dumps(mine))
        self._store.wait(keys, _MEETING + datetime.timedelta(seconds=seconds))
        return [json.loads(value) for value in self._store.multi_get(keys)]

    def call_off(self, stage: str) -> None:
        self._store.set(f"{stage}/off", "")

    def is_called_off(self, stage: str) -> bool:
        return self._store.check([f"{stage}/off"])

    def leave(self) -> None:
        """Torchrun ends all ranks when one fails, and the store may go with the first of them."""
        self.exchange("reported", None)
        keys = [f"left/{number}" for number in range(self._commands)]
        self._store.set(keys[self._number], "")
        if self.is_first:
            self._store.wait(keys, _MEETING)
