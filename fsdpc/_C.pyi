"""The engine. Dtypes go by name; tensors come by DLPack or as NumPy arrays, and go as capsules.

csrc/core/bucket.h says what the methods of Bucket mean, and step.h those of Member, Unit and Model.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, final

from numpy.typing import NDArray
from typing_extensions import Self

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
VOTE_LANE: int
DTYPE_LANE: int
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

RAISED: int
NO_GRAPH: int
MARKED_GRAPH: int
HIDDEN_GRAPH: int

SHARDS: int
SHOWN: int
LENT: int
LENT_OPENLY: int

VISITS: int
FIRST: int
LEADS: int

def cpu_variants() -> list[str]:
    """The instruction sets that this processor has kernels for, fastest first."""

def lend_torch(parts: object, /) -> None:
    """It has the attributes that csrc/python/torch.h lists."""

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
    serves: bool  # a step drives its buckets, so its ranks may do different work
    always_votes: bool
    @property
    def has_refused(self) -> bool:
        """Its last vote has failed, or the launch that it granted."""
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
class Bucket:
    steps: int  # the ranks compare these two, which a step sets from the unit's
    undone: int
    sync: bool
    all_reduce: bool
    root: bool
    unfinished: bool
    transient: bool
    def __new__(
        cls,
        comm: Comm,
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
        """One of its comms is in a call, which a signal's handler may have interrupted."""
    @property
    def unsynced(self) -> bool:
        """It holds a sum of gradients that no reduction has taken yet."""
    @property
    def reducing(self) -> bool: ...
    @property
    def in_flight(self) -> bool:
        """The open stage runs by itself, so it pays to finish it later."""
    @property
    def params(self) -> list[tuple[str, int, list[str]]]:
        """Each one's reduce dtype, its largest shard, and the dtypes that its gradient has had."""
    @property
    def counters(self) -> list[tuple[int, int, int, int, float, float]]:
        """Of the shards, the replicas and the neighbours: csrc/core/counters.h, with the seconds
        spent working in the place of all."""
    @property
    def waits(self) -> list[float]:
        """How long each rank had waited in this bucket by its last reduction. Empty if unknown."""
    def forget_arrivals(self) -> None: ...
    def set_name(self, name: str, model: int, units: int = 0, /) -> None: ...
    def set_divisor(self, divisor: float, /) -> None: ...
    def set_collectives(
        self, launch: _Launch | None, wait: _Wait | None, reduce_scatter: bool, /
    ) -> None:
        """Give it a c10d transport of its own, which may be made to use reduce-scatters."""
    def plan(self, specs: tuple[_Spec, ...], /) -> tuple[int, list[tuple[int, str]]]:
        """Returns the gathered copy's bytes, and each parameter's offset and dtype in it."""
    def adopt(self, shards: tuple[_Tensor, ...], /) -> list[_Capsule]: ...
    def holds(self, shards: tuple[_Tensor, ...], /) -> bool: ...
    def prefetch(self, purpose: int, gathered: _Tensor, ahead: bool = False, /) -> None: ...
    def serve_gather(self, purpose: int, /) -> None: ...
    def serve_replicas(self) -> None: ...
    def gather(self, purpose: int, gathered: _Tensor, /) -> None: ...
    def release_to_neighbours(self, gathered: _Tensor, /) -> None: ...
    def start_reduction(self, gradients: _Each, /) -> None: ...
    def pass_to_replicas(self) -> None: ...
    def finish_reduction(self, earlier: _Each, /) -> list[tuple[int, _Result | None]]:
        """Returns each reduced gradient by index, or None where it was added to `earlier`."""
    def drop_unsynced(self, index: int, /) -> None: ...
    def release(self) -> None: ...
    def reset(self, also_unsynced: bool, /) -> None: ...

@final
class Roster:
    def __new__(cls, shards: tuple[_Tensor, ...], places: tuple[_Place, ...], /) -> Roster: ...
    def is_in_place(self) -> bool: ...
    def is_as_planned(self, core: Bucket, /) -> bool:
        """Whether the shards train as it has planned and, unless transient, lie in its buffer."""
    def note_writes(self, leaves: list[Any], /) -> list[Any] | None:
        """None unless a shard was written since the last call; then the leaves of those whose own
        version counters show it, as those of their local tensors do not."""
    def noted(self, index: int, /) -> tuple[int, int]:
        """The versions of a shard and of its local tensor, at that call."""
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
class Spares:
    def __new__(cls, make_empty: Callable[[], Any] | None, /) -> Spares:
        """It makes a storage without memory. With None, no memory is kept."""
    def clear(self) -> None: ...

class Memory:
    storage: Any
    nbytes: int
    is_allocated: bool
    def allocate(self, spares: Spares, /) -> None: ...
    def free(self, spares: Spares, unit: str, /) -> None: ...
    # For a subclass:
    def _move(self) -> None:
        """Take a new storage, since this one cannot be resized."""

class Member:
    name: str
    core: Bucket  # which gathers
    reducer: Bucket
    shards: Any
    front: Any
    memory: Any
    leaves: list[Any]
    spares: Spares
    due_hooks: list[Any]  # the shards that have been given a gradient, and may have hooks
    reshard_after_forward: int
    face: int
    uses: int
    is_connected: bool
    is_guessed: bool
    was_swapped: bool
    is_early: bool
    is_plain: bool  # its reductions need no Python
    is_rebuilt: bool  # its leaves are made from the copy after each gather
    keeps_storage: bool
    def catch_up(self) -> None: ...
    def reshard(self, until_backward: bool, /) -> None: ...
    def show_leaves(self) -> None: ...
    def show_shards(self) -> None: ...
    # For a subclass:
    def _follow_changes(self) -> None:
        """Unless the shards are settled and unchanged, this and the next precede each gather."""
    def connect(self) -> None: ...
    def _offer(self, starting: bool, /) -> None: ...
    def _complete(self) -> None:
        """Follows each gather, if it `is_rebuilt`. So does the next each release."""
    def free_storage(self) -> None: ...
    def _has_gradients(self) -> bool: ...
    def _start_reduction(self, gradients: tuple[Any, ...] | None, create_graph: bool, /) -> None:
        """This and the next two are for reductions that are not plain. None has taken nothing."""
    def _start_replicas(self, serves: bool, /) -> None: ...
    def _finish_reduction(self) -> list[Any]:
        """Returns what joins `due_hooks`."""
    def _run_hooks(self) -> None: ...
    def _discard(self, also_unsynced: bool, /) -> None: ...

class Unit:
    name: str  # which a subclass sets
    buckets: tuple[Any, ...]
    forward_prefetch: tuple[Unit, ...]
    backward_prefetch: tuple[Unit, ...]
    is_root: bool
    encloses: bool
    steps: int  # that optimizers have taken on its shards
    undone: int  # how many of those came before the last load
    reshard_after_backward: bool
    gathers_in_backward: bool
    is_guessed: bool
    is_hooked: bool
    is_visited: bool
    is_suspended: bool
    def __init__(self, modules: int, /) -> None: ...
    @property
    def model(self) -> Model: ...
    @property
    def calls(self) -> list[Any]:
        """What `enter` was given for each open call, the outermost first."""
    @property
    def has_copy(self) -> bool: ...
    @property
    def in_backward(self) -> bool: ...
    @property
    def stays_gathered(self) -> bool: ...
    def start_unshard(self) -> None: ...
    def finish_unshard(self) -> None: ...
    def reshard(self) -> None: ...
    def resume(self) -> None: ...
    def enter(self, call: Any, /) -> int:
        """By the time that it is left, `call` has an `outcome`."""
    def pass_over(self, module: int, /) -> None: ...
    def leave(self, module: int, /) -> None: ...
    def reach_output(self, visit: Any, time: int, /) -> None:
        """A visit has `began`, and the number of `inputs` that need a gradient."""
    def reach_input(self, visit: Any, /) -> None: ...
    def reach_parameter(self) -> None: ...
    def reach_use(self) -> None: ...
    def begin_backward(self) -> None: ...
    def begin_half(self) -> None: ...
    def end_half(self, completed: bool, /) -> None: ...
    def start_sync(self) -> None: ...
    def await_forward(self, bucket: Any, /) -> None: ...

class Model:
    units: tuple[Any, ...]
    backward: Any  # None, or a weak reference to what will report the running one's end
    open_reductions: int
    has_unsynced: bool
    is_selective: bool  # the running backward is for chosen tensors, so far none of its parameters
    def __new__(cls, units: tuple[Unit, ...], /) -> Self: ...
    @property
    def lead(self) -> Any: ...
    @property
    def visits(self) -> list[Any]:
        """Those that backward is in."""
    def enlist(self) -> None:
        """Become the model of its units."""
    def forget_calls(self) -> None: ...
    def start_last_reductions(self, units: tuple[Unit, ...], spent: bool, /) -> None: ...
    def await_shards(self, units: tuple[Unit, ...], /) -> None:
        """This and the next two may be given the units of any models."""
    def await_replicas(self, units: tuple[Unit, ...], /) -> None: ...
    def await_join(self, units: tuple[Unit, ...], /) -> None: ...
    def fall_behind(self) -> None: ...
    def finish_reductions(self) -> None: ...
    def abandon(self, units: tuple[Unit, ...], also_unsynced: bool, alone: bool, /) -> None: ...
    # For a subclass:
    is_linked: bool  # its units and ties have been looked at since they last changed
    def prepare(self, unit: Any, purpose: int, /) -> None: ...
    def conclude(self) -> None: ...
    def all_units(self) -> tuple[Any, ...]:
        """Of every model, for a request that is not this one's."""
    def volunteer(self, asker: Any, reduces: bool, /) -> None:
        """Comes before one of its units serves, while that model waits."""
    def join_backward(self) -> None:
        """Have the running backward report its end, once."""
    def discard_failed_backward(self) -> None:
        """Outside backward, one that has not ended has failed. Returns when that is cleaned up."""

@final
class Latch:
    """A hook that calls `reach_parameter`, unless the unit expects that or is gone."""

    def __new__(cls, unit: Unit, /) -> Latch: ...
    def __call__(self, *args: Any) -> None: ...
