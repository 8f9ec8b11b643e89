"""Gives each Gloo process group what torch's NCCL backend would have: a communicator of its own."""

import contextlib
import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p

import torch
import torch.distributed as dist

from fsdpc._compat import groups, nccl

FLOAT32, SUM, IN_PROGRESS = 7, 0, 7


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char * 128),)


def make_communicator(api, group):
    """Collective."""
    comm, context, unique = c_void_p(), c_void_p(), UniqueId()
    api.cuInit(0)
    api.cuDevicePrimaryCtxRetain(byref(context), 0)
    api.cuCtxPushCurrent_v2(context)
    if group.rank() == 0:
        api.ncclGetUniqueId(byref(unique))
    dist.broadcast(torch.frombuffer(unique, dtype=torch.uint8), group=group, group_src=0)
    assert api.ncclCommInitRank(byref(comm), group.size(), unique, group.rank()) == 0
    api.cuCtxPopCurrent_v2(None)
    complete(api, comm)
    return comm


def complete(api, comm):
    state = c_int(IN_PROGRESS)
    while state.value == IN_PROGRESS:
        assert api.ncclCommGetAsyncError(comm, byref(state)) == 0


class NcclBackends:
    """As in torch, a communicator is made at first use, and freed when its group ends."""

    lends = True
    same_library = True

    def __init__(self, api):
        self._api, self._comms = api, {}
        borrow, has_none, backend_of = nccl.borrow, nccl.has_none, groups.backend_of

        def borrow_from_nccl(group, device, library):
            if not self.lends:
                return borrow(group, device, library)
            backend = _Backend(self._comms, group.group_name)
            self.communicator(group)
            groups.backend_of = lambda *_: backend
            try:
                return borrow(group, device, library)
            finally:
                groups.backend_of = backend_of

        nccl.borrow = borrow_from_nccl
        nccl.has_none = lambda *args: has_none(*args) and not self.lends
        nccl.is_torchs_library = lambda library: self.same_library
        torch.cpu.device = lambda device: contextlib.nullcontext()
        self._free_before("shutdown")
        self._free_before("abort")

    def _free_before(self, method):
        torchs = getattr(dist.ProcessGroup, method)

        def end(group):
            if (comm := self._comms.pop(group.group_name, None)) is not None:
                if method == "shutdown":
                    self._api.ncclCommFinalize(comm)
                    complete(self._api, comm)
                self._api.double_free_communicator(comm)
            torchs(group)

        setattr(dist.ProcessGroup, method, end)

    def communicator(self, group):
        if group.group_name not in self._comms:
            self._comms[group.group_name] = make_communicator(self._api, group)
        return self._comms[group.group_name]

    def all_reduce(self, tensor, group):
        """One of torch's own collectives, on the default stream."""
        data, comm = c_void_p(tensor.data_ptr()), self.communicator(group)
        self._api.ncclAllReduce(data, data, c_size_t(tensor.numel()), FLOAT32, SUM, comm, None)
        complete(self._api, comm)


class _Backend:
    def __init__(self, comms, name):
        self._comms, self._name = comms, name

    def _comm_ptr(self):
        return self._comms.get(self._name, c_void_p()).value or 0
