"""The stages in their order, and what a process is told so that it can take part in one."""

import enum
from dataclasses import dataclass


class Who(enum.Enum):
    FIRST = enum.auto()  # one process, with the machine to itself
    EACH_CARD = enum.auto()  # one for each card, or each host without cards, and each by itself
    ALL = enum.auto()  # all ranks, in one process group


@dataclass(frozen=True)
class Stage:
    name: str
    title: str
    seconds: float  # its time limit, from the start of its processes to their exit
    who: Who
    function: str  # in this package; it takes a `Rank`


STAGES = {
    stage.name: stage
    for stage in (
        Stage("machine", "versions and devices", 60, Who.EACH_CARD, "machine:describe"),
        Stage("kernels", "against the reference", 90, Who.EACH_CARD, "kernels:check"),
        Stage("one-rank", "training alone", 60, Who.EACH_CARD, "cases:on_one_rank"),
        Stage("collective", "torch's own, without fsdpc", 60, Who.ALL, "machine:communicate"),
        Stage("ranks", "training together", 180, Who.ALL, "cases:on_all_ranks"),
        Stage("step-one", "a step on one rank", 60, Who.FIRST, "steps:on_real_ranks"),
        Stage("step-fake", "a step on one rank posing as eight", 60, Who.FIRST, "steps:as_eight"),
        Stage("step-ranks", "a step on all ranks", 90, Who.ALL, "steps:on_real_ranks"),
    )
}


@dataclass(frozen=True)
class Assignment:
    stage: str
    device: str  # cpu or cuda
    backend: str  # of the process group
    rank: int  # this and the next three count the ranks that work together in the stage
    world: int
    local_rank: int  # but this one always chooses the card
    local_world: int
    store: str  # where they meet: a file's path, or host:port
    key: str  # their prefix in it
    timeout: float  # the process group's, in seconds
    journal: str  # the file for its progress and its cases, with a line of JSON for each
    parent: int  # the command's process
