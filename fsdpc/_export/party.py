"""The ranks that export a model: which of them writes, and how one's error reaches all."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fsdpc._comm.comm import comm_of
from fsdpc._compat import devices


class Party:
    """The ranks of the tensors' meshes. If there are none, every rank, or just this one `alone`."""

    def __init__(self, tensors: Iterable[object], task: str, alone: bool) -> None:
        """Collective."""
        meshes = dict.fromkeys(t.device_mesh for t in tensors if isinstance(t, DTensor))
        groups = {g: devices.mesh_device(mesh) for mesh in meshes for g in mesh.get_all_groups()}
        self._groups: list[Any] = [group for group in groups if group.size() > 1]
        for group in self._groups:
            if (comm := comm_of(group, groups[group])).core.transport is not None:
                comm.meet("fsdpc.export")
        if not groups and not alone and dist.is_initialized():
            self._groups = [dist.group.WORLD]
        self._task, self.rank = task, dist.get_rank() if dist.is_initialized() else 0
        self.writer = min(self._poll(None).values())
        self.writes = self.rank == self.writer

    def _poll(self, answer: Any) -> dict[Any, int]:
        """Collective. Each answer that any rank gives, with the first rank that gives it."""
        answers = {answer: self.rank}
        for group in self._groups:
            found: list[Any] = [None] * group.size()
            dist.all_gather_object(found, list(answers.items()), group)
            answers = {}
            for each, rank in sorted((pair for own in found for pair in own), key=lambda p: p[1]):
                answers.setdefault(each, rank)
        return answers

    def compare(self, facts: dict[str, str]) -> None:
        """Collective. Raises unless they are the same on every rank."""
        (first, a), *others = self._poll(tuple(facts.values())).items()
        for other, b in others:
            name, x, y = next(f for f in zip(facts, first, other, strict=True) if f[1] != f[2])
            raise ValueError(
                f"export's {name} is {x} on rank {a} but {y} on rank {b}; "
                "pass the same on every rank"
            )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Collective at its end, where every rank raises if the block has failed on any."""
        cause, report = None, None
        try:
            yield
        except Exception as error:
            cause, number = error, getattr(error, "errno", None)
            if isinstance(error, OSError) and number:
                report = ("OSError", number, str(error).removeprefix(f"[Errno {number}] "))
            else:
                report = (type(error).__name__, None, str(error))
        for found, rank in self._poll(report).items():
            if found is not None:
                kind, number, text = found
                start = f"{self._task} failed on rank {rank}"
                if number:
                    raise OSError(number, f"{start}: {text}") from cause
                if kind == "ValueError":
                    raise ValueError(f"{start}: {text}") from cause
                raise RuntimeError(f"{self._task} failed on rank {rank}: {kind}: {text}") from cause
