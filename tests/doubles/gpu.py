"""A rank's handle on its pretended GPU. Only ranks may load the doubles: they refuse a fork."""

import contextlib
import ctypes
import functools
from ctypes import c_char_p, c_int, c_int64, c_uint64, c_void_p, py_object
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fsdpc
from doubles.autograd import run_backwards_on_a_thread
from doubles.groups import NcclBackends
from fsdpc import _C
from fsdpc._compat import devices

DLPACK_CPU = 1
CAPSULE = b"dlpack_exchange_api"


class Entry(NamedTuple):
    """One line of the journal."""

    kind: str  # kernel, collective, wait, allocate, free, mark...
    what: str
    size: int
    stream: int
    clock: tuple[int, ...]

    def precedes(self, other):
        """Whether the streams' waits make this end before `other` starts."""
        return (
            self.stream < len(other.clock) and self.clock[self.stream] <= other.clock[self.stream]
        )


class Gpu:
    """Makes every CPU mesh of this process run on the doubles.

    Until first use, a test may change `driver`, `nvrtc` and `nccl`: the libraries to load. It
    may also set `backends.lends` to False, for process groups that have no NCCL, as with Gloo.
    """

    def __init__(self, library, folder, **settings):
        self.driver = self.nvrtc = self.nccl = library
        self.library = ctypes.CDLL(library)
        for name, result, *parameters in [
            ("adopt_torch", c_void_p, c_void_p),
            ("take_faults", c_char_p),
            ("take_journal", c_char_p),
            ("new_stream", c_void_p),
            ("swap_stream", c_void_p, c_void_p),
            ("wait_stream", None, c_void_p, c_void_p),
            ("use", None, c_void_p, c_int64, c_int, c_char_p),
            ("record_stream", None, c_void_p, c_void_p),
        ]:
            function = getattr(self.library, f"double_{name}")
            function.restype, function.argtypes = result, parameters
        self.set(folder=folder, **settings)

        unwrap = _python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
        wrap = _python_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
        table = unwrap(torch.Tensor.__dlpack_c_exchange_api__, CAPSULE)
        self.exchange = wrap(self.library.double_adopt_torch(table), CAPSULE, None)
        devices.open_device = lambda device: self.device
        devices.nccl_library = lambda device: self.nccl
        devices.recycles_memory = lambda device: False
        self._faults = []
        run_backwards_on_a_thread(library)
        self._watch_for_open_work()
        self.backends = NcclBackends(self.library)

    @functools.cached_property
    def device(self):
        empty = functools.partial(torch.empty, dtype=torch.uint8)
        return _C.cuda_device(self.exchange, empty, DLPACK_CPU, 0, 0, self.driver, (self.nvrtc,))

    def set(self, **settings):
        """Change how the doubles behave. "" undoes a setting.

        timing: when side streams run their work: "late", "early", or "shuffled" by `seed`
        patience: the seconds after which late work runs in any case
        ignored_wait: a class of stream waits, as the journal names it, that has no effect
        wrong: a kernel ("pack", "sum") or collective ("all-gather"...) whose results are spoiled
        refused, hung, broken: a collective that fails at its launch, never ends, or fails later
        failing: a function of the driver or of NCCL's set-up that returns an error
        out_of_memory: whose allocations fail, "engine" or "torch"
        capturing: 1 while the streams claim to be capturing a graph
        driver_version, nccl_version: what the libraries claim to be
        """
        for name, value in settings.items():
            self.library.double_set(name.encode(), str(value).encode())

    # ---- Faults

    def take_faults(self):
        """What has gone wrong since the last call. A test that expects faults takes them."""
        faults, self._faults = self._faults, []
        return faults + self.library.double_take_faults().decode().splitlines()

    def check(self):
        __tracebackhide__ = True
        faults = self.take_faults()
        if self.library.double_contexts_pushed() or self.library.double_groups_open():
            faults.append("a context was left pushed, or an NCCL group open")
        if dist.is_initialized() and self.communicators > len(dist.distributed_c10d._world.pg_map):
            faults.append("a process group has a second communicator")
        assert not faults, "\n".join(["the doubles saw:", *faults])

    @property
    def communicators(self):
        return self.library.double_count_communicators()

    def _side_work(self):
        launched, followed = c_uint64(), c_uint64()
        self.library.double_count_side_work(ctypes.byref(launched), ctypes.byref(followed))
        return launched.value, followed.value

    def _watch_for_open_work(self):
        """The user's own collectives may follow a forward or a backward, so ours must be over."""
        depth, is_last_backward = 0, True

        def watched(function, name):
            @functools.wraps(function)
            def call(*args, **kwargs):
                nonlocal depth
                before, _ = self._side_work()
                depth += 1
                try:
                    return function(*args, **kwargs)
                finally:
                    depth -= 1
                    launched, followed = self._side_work()
                    if not depth and is_last_backward and launched > max(before, followed):
                        self._faults.append(f"work was left open at the end of {name}")

            return call

        def set_is_last_backward(module, value, original=fsdpc.FSDPModule.set_is_last_backward):
            nonlocal is_last_backward
            original(module, value)
            is_last_backward = value

        nn.Module.__call__ = watched(nn.Module.__call__, "a forward")
        torch.autograd.backward = watched(torch.autograd.backward, "a backward")
        torch.autograd.grad = watched(torch.autograd.grad, "a backward")
        fsdpc.FSDPModule.set_is_last_backward = set_is_last_backward

    # ---- The journal

    @contextlib.contextmanager
    def journal(self):
        """Gives a list that, after the block, holds an Entry for all that the device saw in it."""
        entries = []
        self.set(journal=1)
        try:
            yield entries
        finally:
            self.set(journal="")
            for line in self.library.double_take_journal().decode().splitlines():
                kind, what, size, stream, clock = line.split("\t")
                clock = tuple(map(int, clock.split()))
                entries.append(Entry(kind, what, int(size), int(stream), clock))

    def mark(self, what):
        """Put an entry into the journal, as work on the current stream."""
        self.library.double_mark(what.encode())

    # ---- Torch's side. The default stream is None.

    def new_stream(self):
        return self.library.double_new_stream()

    def wait_stream(self, waiter, other):
        self.library.double_wait_stream(waiter, other)

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.library.double_swap_stream(stream)
        try:
            yield
        finally:
            self.library.double_swap_stream(before)

    def record_stream(self, tensor, stream):
        self.library.double_record_stream(tensor.untyped_storage()._cdata, stream)

    def watching_operators(self):
        """A context in which torch's own reads and writes count in races too. It is slow."""
        return _Operators(self.library.double_use)


class _Operators(TorchDispatchMode):
    def __init__(self, use):
        super().__init__()
        self._use = use
        self.seen = set()  # the operators' names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        self.seen.add(name)
        if not operator.is_view and not name.startswith(("set_", "is_", "empty")):
            for tensors, write in ((args, kwargs), False), (result, True):
                for tensor in tree_leaves(tensors):
                    self._report(tensor, write, name)
        return result

    def _report(self, tensor, write, name):
        if isinstance(tensor, DTensor):
            tensor = tensor._local_tensor
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.numel():
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            self._use(tensor.data_ptr(), (last + 1) * tensor.itemsize, write, name.encode())


def _python_function(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))
