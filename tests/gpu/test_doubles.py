"""The doubles catch what they are there to catch. test_streams.py shows that for races."""

from ctypes import byref, c_size_t, c_void_p

import backends
import pytest
import torch
import torch.distributed as dist
from doubles.groups import make_communicator
from ranks import on_ranks
from torch import nn

pytestmark = pytest.mark.backends("double-nccl")

FLOAT32, BFLOAT16, SUM = 7, 9, 0


class Nccl:
    """A communicator that the test drives itself. Its collectives work in place."""

    def __init__(self, rank, world):
        self.api = api = backends.gpu.library
        self.comm = make_communicator(api, dist.group.WORLD)
        self.side, context = c_void_p(), c_void_p()
        api.cuDevicePrimaryCtxRetain(byref(context), 0)
        api.cuCtxPushCurrent_v2(context)
        api.cuStreamCreateWithPriority(byref(self.side), 1, -1)
        api.cuCtxPopCurrent_v2(None)

    def all_reduce(self, address, count, kind=FLOAT32, stream=None):
        data = c_void_p(address)
        self.api.ncclAllReduce(data, data, c_size_t(count), kind, SUM, self.comm, stream)

    def all_gather(self, address, count, place):
        mine, whole = c_void_p(address + 4 * count * place), c_void_p(address)
        self.api.ncclAllGather(mine, whole, c_size_t(count), FLOAT32, self.comm, None)


def assert_fault(start):
    __tracebackhide__ = True
    faults = backends.gpu.take_faults()
    assert any(fault.startswith(start) for fault in faults), faults


@on_ranks(2)
def test_ranks_that_launch_differently_are_caught(rank, world):
    nccl, x = Nccl(rank, world), torch.zeros(8)
    launches = [
        lambda: nccl.all_reduce(x.data_ptr(), 4),
        lambda: nccl.all_gather(x.data_ptr(), 4, rank),
    ]
    for launch in reversed(launches) if rank else launches:
        launch()
    assert_fault("ranks disagree")
    nccl.all_reduce(x.data_ptr(), 4 + rank)
    assert_fault("ranks disagree")
    nccl.all_reduce(x.data_ptr(), 4, BFLOAT16 if rank else FLOAT32)
    assert_fault("ranks disagree")


@on_ranks(2)
def test_bad_memory_is_caught(rank, world):
    nccl, x = Nccl(rank, world), torch.zeros(8)
    address = x.data_ptr()
    nccl.all_reduce(address, 9)
    assert_fault("out of bounds")
    nccl.all_reduce(address + 4, 4)
    assert_fault("NCCL was given a buffer that is not 16-byte aligned")
    nccl.all_gather(address, 4, 1 - rank)
    assert_fault("NCCL was given buffers that overlap")
    del x
    nccl.all_reduce(address, 8)
    assert_fault("use after free")


@on_ranks(2)
def test_open_work_an_early_free_and_a_second_communicator_are_caught(rank, world):
    nccl, x = Nccl(rank, world), torch.zeros(8)
    layer = nn.Identity()
    layer.register_forward_hook(lambda *_: nccl.all_reduce(address, 8, stream=nccl.side))
    address = x.data_ptr()
    layer(None)
    assert_fault("work was left open at the end of a forward")
    del x
    assert_fault("early free")
    Nccl(rank, world)
    with pytest.raises(AssertionError, match="second communicator"):
        backends.gpu.check()
    dist.new_group()  # which accounts for it


@on_ranks(3)
def test_sums_round_at_every_hop(rank, world):
    x = torch.full((8,), 256 if rank == 1 else 1, dtype=torch.bfloat16)
    Nccl(rank, world).all_reduce(x.data_ptr(), 8, BFLOAT16)
    assert x.tolist() == [256] * 8  # 258 is a bf16, but 257 is not


@on_ranks(1)
def test_a_kernel_is_held_to_allocated_and_aligned_memory(rank, world):
    device, target = backends.gpu.device, torch.zeros(8)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        device.convert(target, torch.frombuffer(bytearray(32), dtype=torch.float32))
    assert_fault("out of bounds")
    source = torch.zeros(33, dtype=torch.uint8)
    device.convert(target, torch.from_numpy(source.numpy()[1:17].view("float16")))
    assert_fault("misaligned access")
