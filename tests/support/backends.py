"""The devices and transports that a test's ranks can run on.

The training suite runs on those that `--backend` names. Any other test runs on
the first, unless it names its own:

    @pytest.mark.backends("c10d", "double-nccl")    # or *backends.ALL
    @on_ranks(2)
    def test_something(rank, world, backend): ...   # the argument `backend` is optional

On a rank, `backends.current` is its backend and `backends.gpu` its pretended GPU, if it has one.
With the doubles, CPU tensors made on the rank stand for device memory, and any fault that the
doubles see fails the test. With real cards, tensors are made on the rank's card by default.
"""

import contextlib
import dataclasses
import os

import pytest


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    device: str  # cpu, double or cuda
    transport: str
    gather: str = "direct"
    apart: bool = False  # each rank behaves as if it had a host to itself

    @property
    def sums_in_collectives(self):
        """Whether the ranks' gradients are added in the reduce dtype, in a library's own order."""
        return self.device != "cpu"

    def prepare(self):
        """In the parent, which must never start CUDA: that does not survive a fork."""
        if self.device == "double":
            from doubles.build import library

            library()
        if self.device == "cuda":
            import torch

            if not torch.cuda.device_count():
                pytest.skip("needs an NVIDIA GPU, and --backend cuda")

    @contextlib.contextmanager
    def rank(self, rank, world, folder):
        """Set up one rank, and give the name of the backend for its process group."""
        global current, gpu
        current = self
        if self is not DEFAULT:  # which is left to the engine's own choice
            os.environ["FSDPC_TRANSPORT"] = self.transport
        if self.transport == "shm":  # whatever this machine's number of cores
            os.environ.setdefault("FSDPC_SHM_OVERLAP", "on" if self.gather == "direct" else "off")
        if self.transport == "nccl" and self.gather != "direct":  # which is the default
            os.environ["FSDPC_GATHER"] = self.gather
        if self.apart:
            place_on_hosts(1)
        if self.device == "double":
            from doubles.build import library
            from doubles.gpu import Gpu

            timing = "shuffled" if self.transport == "nccl" and self.gather == "packed" else "late"
            gpu = Gpu(library(), folder, timing=timing, seed=rank)
            gpu.backends.lends = self.gather == "direct"  # so the other makes its own communicator
        elif self.device == "cuda":
            import torch

            from benchmarks.cards import take_card

            torch.set_default_device(take_card(rank, world))
            torch.backends.cudnn.deterministic = True
        try:
            yield "cpu:gloo,cuda:nccl" if self.device == "cuda" else "gloo"
        except Exception:
            if gpu:
                gpu.check()  # a fault explains more than the wrong value that it led to
            raise
        if gpu:
            gpu.check()


def place_on_hosts(ranks_per_host):
    """On every rank, before the first forward: let only ranks of one "host" share memory."""
    from fsdpc._comm.comm import Comm

    def meet_nearby(ranks, meet=Comm._meet_nearby):
        if len({rank // ranks_per_host for rank in ranks.peers.names}) > 1:
            raise OSError("the test has placed the ranks on several hosts")
        meet(ranks)

    Comm._meet_nearby = meet_nearby


BACKENDS = {
    backend.name: backend
    for backend in [
        Backend("shm", "cpu", "shm", "packed"),
        Backend("shm-overlap", "cpu", "shm"),
        Backend("c10d", "cpu", "c10d", "packed"),
        Backend("hosts", "cpu", "c10d", "packed", apart=True),
        Backend("double-nccl", "double", "nccl"),
        Backend("double-packed", "double", "nccl", "packed"),
        Backend("double-c10d", "double", "c10d", "packed"),
        Backend("double-hosts", "double", "nccl", apart=True),
        Backend("cuda", "cuda", "nccl"),
        Backend("cuda-packed", "cuda", "nccl", "packed"),
        Backend("cuda-c10d", "cuda", "c10d", "packed"),
        Backend("cuda-hosts", "cuda", "nccl", apart=True),
    ]
}
ALL = tuple(BACKENDS)
WITHOUT_A_CARD = tuple(name for name in ALL if BACKENDS[name].device != "cuda")
DEFAULT = BACKENDS["shm"]

current = DEFAULT
gpu = None
