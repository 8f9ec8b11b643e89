"""The engine. Dtypes go by name; tensors come by DLPack or as NumPy arrays, and go as capsules.

csrc/core/bucket.h says what each method of Bucket means.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, final

from numpy.typing import NDArray

_Capsule: TypeAlias = Any
_Tensor: TypeAlias = object
# Name, shape, sharded dimension, master dtype, a compute dtype that overrides the policy,
# requires_grad and, if that is not the master dtype, the dtype of the sharded gradient.
_Spec: TypeAlias = (
    tuple[str, tuple[int, ...], int, str, str | None, bool]
    | tuple[str, tuple[int, ...], int, str, str | None, bool, str | None]
)
_Each: TypeAlias = tuple[_Tensor | None, ...]  # one for each parameter
# A reduced gradient: a capsule or, on a GPU, a view of a tensor from torch's allocator.
_Result: TypeAlias = Any
# Starts collectives, each a pattern with its `data` and `received`. Its result goes to the wait.
_Launch: TypeAlias = Callable[[list[tuple[int, _Capsule, _Capsule | None]]], Any]
_Wait: TypeAlias = Callable[[Any], None]
# A module's table of parameters, a key in it, what to call in place of writing there, and the index
# of the shard that belongs there.
_Place: TypeAlias = tuple[dict[str, Any], str, Callable[[Any], None] | None, int]

OUT_OF_STEP: str

SETUP_LANE: int
HEADER_LANE: int
GRADIENT_LANE: int

PATTERN_ALL_GATHER: int
PATTERN_REDUCE_SCATTER: int
PATTERN_ALL_REDUCE: int
PATTERN_ALL_TO_ALL: int

GATHER_FOR_FORWARD: int
GATHER_FOR_BACKWARD: int
GATHER_FOR_USER: int

RESHARD_UNLESS_ROOT: int
RESHARD_ALWAYS: int
RESHARD_NEVER: int
RESHARD_TO_NEIGHBOURS: int

NO_GRAPH: int
MARKED_GRAPH: int
HIDDEN_GRAPH: int
RECOMPUTED: int

def cpu_variants() -> list[str]:
    """The instruction sets that this processor has kernels for, fastest first."""

def same_memory(first: list[Any], second: list[Any], /) -> bool:
    """True only if the tensors are, pair by pair, the same contiguous elements."""

def lie_plainly(tensors: tuple[_Tensor | None, ...], types: set[Any], /) -> bool:
    """True only if each is None, or of one of the types and fit to be read as it lies."""

def plain_array(array: NDArray[Any], /) -> NDArray[Any]:
    """The array if the engine can read it in place, or else a contiguous, aligned, native copy."""

def array_of(capsule: _Capsule, find_dtype: Callable[[str], Any], what: str, /) -> NDArray[Any]:
    """Consumes a DLPack capsule, versioned or not. The array keeps its memory alive.

    `find_dtype` turns a dtype's name into NumPy's dtype. Errors call the tensor `what`.
    """

def cuda_device(
    exchange: _Capsule,
    empty: Callable[[int], _Tensor],
    dl_type: int,
    dl_index: int,
    ordinal: int,
    driver_library: str,
    nvrtc_libraries: tuple[str, ...],
    /,
) -> Device:
    """Card `ordinal`, with the memory and streams that `exchange` gives for that DLPack device.

    `empty` gives a tensor of so many bytes there, for sharded gradients to be views of.
    Raises OSError if the driver, the card or the kernels do not load.
    """

def cuda_architectures() -> list[str]:
    """What nvcc compiled into this build, such as sm_90 and compute_75. Empty without nvcc."""

def cuda_driver_version(library: str, /) -> int:
    """1000 * major + 10 * minor. Like the next three, raises OSError for an unusable library."""

def nvrtc_version(library: str, /) -> int: ...
def nvrtc_compile(library: str, architecture: int, /) -> tuple[bytes, str]:
    """The kernels as a cubin for sm_<architecture>, and the compiler's warnings."""

def nccl_version(library: str, /) -> int:
    """10000 * major + 100 * minor + patch."""

@final
class Device:
    def __new__(cls, variant: str | None, /) -> Device: ...
    @property
    def name(self) -> str: ...
    @property
    def max_terms(self) -> int: ...
    def convert(self, target: _Tensor, source: _Tensor, /) -> None: ...
    def sum(
        self,
        target: _Tensor,
        sources: tuple[_Tensor, ...],
        reduce_dtype: str,
        divisor: float,
        accumulate: bool,
        /,
    ) -> None: ...
    def adamw(
        self,
        params: tuple[_Tensor, ...],
        grads: tuple[_Tensor, ...],
        means: tuple[_Tensor, ...],
        squares: tuple[_Tensor, ...],
        peaks: tuple[_Tensor, ...],
        steps: tuple[_Tensor, ...],
        places: tuple[tuple[int, int, int, int], ...],
        lr: float | _Tensor,
        beta1: float | _Tensor,
        beta2: float | _Tensor,
        eps: float,
        weight_decay: float,
        maximize: bool,
        skip: float | _Tensor,
        /,
    ) -> None:
        """`peaks` may be empty. A step is an fp32 scalar, and a setting's tensor an fp64 one.

        A place is (parameter, first, width, gap), as in core/device.h. Without any, the parameters
        are whole, and numbered from 0.

        If a tensor does not fit, it raises ValueError and has changed nothing.
        """
    def squares(self, tensors: tuple[_Tensor, ...], /) -> list[float] | None:
        """Each tensor's sum of squares, or None on a device that the host would wait for."""

@final
class Comm:
    def __new__(
        cls,
        device: Device,
        rank: int,
        job_ranks: tuple[int, ...],
        exchange: Callable[[int, bytes, bool], bytes],
        timeout: Callable[[], float],
        /,
    ) -> Comm:
        """`exchange(lane, mine, wait)` all-gathers bytes; without `wait` its result is unused."""
    @property
    def transport(self) -> str | None: ...
    @property
    def is_nearby(self) -> bool: ...
    @property
    def overlaps(self) -> bool: ...
    @property
    def gathers_in_place(self) -> bool: ...
    def meet_nearby(self) -> None:
        """Collective. Raises OSError on every rank if they cannot share memory."""
    def connect_nearby(self, overlap_from_bytes: int = -1, /) -> None:
        """Carry units over that memory too. Raises OSError if the device cannot.

        Unless the size is negative, gathers can be prefetched, and from that size on use a thread.
        """
    def connect_nccl(
        self, library: str, in_place: bool, communicator: Callable[[], int] | None, /
    ) -> None:
        """Collective. Raises OSError on every rank if one cannot load NCCL.

        `communicator` gives the address of one to borrow, at each launch. Without it, one is made.
        """
    def connect_fake(self, in_place: bool, /) -> None:
        """As with NCCL, but the other ranks do not exist."""
    def connect_c10d(self, launch: _Launch, wait: _Wait, /) -> None: ...
    def all_reduce(self, tensor: _Tensor, /) -> None: ...
    def drain(self, seconds: float, /) -> None:
        """Wait for what NCCL has been given. Raises RuntimeError if that takes too long."""
    def let_go(self, finalize: bool, /) -> None:
        """Use the communicator no more. With `finalize`, which is collective, destroy our own."""

@final
class Latch:
    shut: bool
    def __new__(cls, action: Callable[[], None], /) -> Latch:
        """The collector cannot see `action`, so it must not lead back to the latch."""
    def __call__(self, *args: Any) -> None: ...

@final
class Roster:
    def __new__(
        cls, shards: tuple[_Tensor, ...], places: tuple[_Place, ...], torch: tuple[Any, ...], /
    ) -> Roster: ...
    def is_in_place(self) -> bool: ...
    def is_as_planned(self, core: Bucket, /) -> bool:
        """Whether the shards train as it has planned and, unless transient, lie in its buffer."""
    def note_writes(self, leaves: list[Any], /) -> list[Any] | None:
        """None unless a shard was written since the last call; then the leaves of those whose own
        version counters show it, as those of their local tensors do not."""
    def noted(self, index: int, /) -> tuple[int, int]:
        """The versions of a shard and of its local tensor, at that call."""
    def outdate(self, core: Bucket, /) -> None:
        """Make it gather again, for whoever wants its copy."""
    def drop_unsynced(self, core: Bucket, index: int, /) -> None: ...
    def ready(self, leaves: list[Any], trainable: list[bool], /) -> None:
        """Set their requires_grad, and note their versions."""
    def give_way(self, leaves: list[Any], /) -> None:
        """Put other parameters where the modules hold the shards."""
    def come_back(self, leaves: list[Any], trainable: list[bool], /) -> list[Any] | None:
        """Undo that, where the modules still hold them. Shards follow leaves that were frozen or
        thawed meanwhile. Returns the leaves that were written, if any."""
    def take_gradients(self, leaves: list[Any], /) -> tuple[Any, ...]: ...
    def gradients(self) -> tuple[Any, ...] | None:
        """Those of the shards, or None if none has one."""
    def deliver(self, reduced: list[tuple[int, _Result | None]], /) -> list[Any]:
        """Make each result that shard's `.grad`. Returns the named shards that may have hooks."""

class Sieve:
    """A `__torch_function__`: `bypass` for the functions in `harmless`, `handle` for the rest."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

@final
class Order:
    def visit(self, unit: int, /) -> int | None:
        """The unit that followed this one in the last pass."""
    def end_pass(self) -> None: ...

@final
class Bucket:
    reshard_after_forward: int
    reshard_after_backward: bool
    sync: bool
    all_reduce: bool
    root: bool
    unfinished: bool
    transient: bool
    def __new__(
        cls,
        group: Comm,
        name: str,
        param_dtype: str | None,
        reduce_dtype: str | None,
        replicas: Comm | None = None,
        neighbours: Comm | None = None,
        /,
    ) -> Bucket: ...
    @property
    def gathered(self) -> bool: ...
    @property
    def gathering(self) -> bool: ...
    @property
    def busy(self) -> bool:
        """One of its groups is in a call, which a signal's handler may have interrupted."""
    @property
    def wanted(self) -> bool:
        """The user, or a backward that will announce itself, still wants the gathered copy."""
    @property
    def overlapping(self) -> bool:
        """A gather can be prefetched."""
    @property
    def gathered_in_place(self) -> bool:
        """A prefetch needs the gathered copy's memory."""
    @property
    def unsynced(self) -> bool:
        """It holds a sum of gradients that no reduction has taken yet."""
    @property
    def reducing(self) -> bool: ...
    @property
    def before_replicas(self) -> bool:
        """The open stage of the reduction is the first of two."""
    @property
    def in_flight(self) -> bool:
        """That stage runs by itself, so it pays to finish it later."""
    @property
    def params(self) -> list[tuple[str, int, list[str]]]:
        """Each one's reduce dtype, its largest shard, and the dtypes that its gradient has had."""
    @property
    def counters(self) -> list[tuple[int, int, int, int, float, float]]:
        """Of the shards, the replicas and the neighbours: csrc/core/counters.h, with the seconds
        spent working in the place of all."""
    @property
    def waits(self) -> list[float]:
        """How long each rank had waited in this unit by its last reduction. Empty if unknown."""
    def forget_arrivals(self) -> None: ...
    def set_name(self, name: str, model: int, units: int = 0, /) -> None: ...
    def set_divisor(self, divisor: float, /) -> None: ...
    def set_collectives(
        self, launch: _Launch | None, wait: _Wait | None, reduce_scatter: bool, /
    ) -> None:
        """Give the unit a c10d transport of its own, which may be made to use reduce-scatters."""
    def plan(self, specs: tuple[_Spec, ...], /) -> tuple[int, list[tuple[int, str]]]:
        """Returns the gathered copy's bytes, and each parameter's offset and dtype in it."""
    def adopt(self, shards: tuple[_Tensor, ...], /) -> list[_Capsule]: ...
    def holds(self, shards: tuple[_Tensor, ...], /) -> bool: ...
    def needs_gather(self, purpose: int, /) -> bool: ...
    def prefetch(self, purpose: int, gathered: _Tensor, asker: str | None = None, /) -> None: ...
    def gather(self, purpose: int, gathered: _Tensor, /) -> None: ...
    def keep(self) -> None: ...
    def end_forward(self, outcome: int, /) -> bool: ...
    def release_until_backward(self, gathered: _Tensor, /) -> None: ...
    def begin_backward(self) -> None: ...
    def expect_gradients(self) -> None: ...
    def owes_reduction(self) -> bool: ...
    def start_reduction(self, gradients: _Each, /) -> None: ...
    def pass_to_replicas(self) -> None: ...
    def finish_reduction(self, earlier: _Each, /) -> list[tuple[int, _Result | None]]:
        """Returns each reduced gradient by index, or None where it was added to `earlier`."""
    def end_backward(self, create_graph: bool, spent: bool, /) -> bool: ...
    def release(self) -> None: ...
    def reset(self, also_unsynced: bool, /) -> None: ...
