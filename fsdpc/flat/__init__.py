"""Sharded flat buffers for any array: the engine of `fully_shard`, without autograd or torch.

Example::

    from fsdpc import flat

    group = flat.Group()
    unit = flat.Unit(group, {"weight": (64, 32), "bias": (64,)})
    unit.load({"weight": weight})

    gradients = my_backward(unit.gather(), batch)
    for name, gradient in unit.reduce(gradients).items():
        unit.shards[name] -= 0.1 * gradient
"""

import collections
import math
import numbers
import operator
import os
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from fsdpc import _C
from fsdpc._settings import open_cpu
from fsdpc.flat import arrays as _arrays
from fsdpc.flat.arrays import Array
from fsdpc.flat.rendezvous import Meeting

__all__ = ["Group", "Unit"]

_LONGEST_TIMEOUT = 1e9


class Group:
    """The processes, on one host, that shard together. Making one waits for all of them.

    Args:
        rank: This process's number, from 0. By default $RANK, which torchrun sets.
        world_size: How many there are. By default $WORLD_SIZE. Without these or a name, one.
        name: What the ranks find each other by: any text that no other job of this user is
            starting with. By default it comes from $MASTER_ADDR and $MASTER_PORT.
        timeout: The seconds after which any wait for another rank raises RuntimeError.

    Example::

        group = flat.Group()                       # under torchrun, or alone
        group = flat.Group(rank, 2, name="my-job")  # under anything else
    """

    def __init__(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        name: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._rank, self._world = _place(rank, world_size, expects_others=isinstance(name, str))
        seconds = min(_positive(timeout, "timeout"), _LONGEST_TIMEOUT)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        if name is None:
            name = _launchers_name() if self._world > 1 else ""
        device = open_cpu()
        if self._world > device.max_terms:
            raise ValueError(f"world_size is {self._world}, and the limit is {device.max_terms}")
        with Meeting(name, self._rank, self._world, seconds) as meeting:
            if self._world > 1:
                meeting.convene()
            ranks = tuple(range(self._world))
            self._core = _C.Comm(device, self._rank, ranks, meeting.exchange, lambda: seconds)
            self._core.meet_nearby()
            self._core.connect_nearby()
            meeting.exchange(_C.SETUP_LANE, b"", True)  # from here on, the engine sees a death
        self._units = collections.Counter[str | None]()  # how many have had each name

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world

    def all_reduce(self, value: Any) -> Array:
        """The sum over the ranks of an array or a number, as a new array. Integers sum as float64.

        Example::

            mean_loss = group.all_reduce(loss) / group.world_size
        """
        array = _C.plain_array(_arrays.view_of(value, "the value to sum"))
        total = array.astype(np.float64) if array.dtype.kind in "biu" else array.copy()
        self._core.all_reduce(total)
        return total

    def __repr__(self) -> str:
        return f"<fsdpc.flat.Group: rank {self._rank} of {self._world}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Group cannot be pickled or copied; make one in each process")


class Unit:
    """Named arrays that are sharded by rows, and gathered and reduced together. They start as zero.

    Making one does not communicate. Every rank declares the same units, and calls `gather` and
    `reduce` in the same order; otherwise all get an error that names the difference.

    Args:
        group: The ranks to shard over.
        shapes: The whole shape of each array, by name.
        dtype: What the shards are stored in: one dtype, or one for each name.
        param_dtype: What `gather` casts floating-point arrays to. None leaves each as it is.
        reduce_dtype: What gradients are summed as. None means the dtype of each array's shard.
        divide_factor: What the sum of the gradients is divided by. None means the world size.
        name: What errors call this unit.

    Example::

        shapes = {"weight": (64, 32), "bias": (64,)}
        unit = flat.Unit(group, shapes, param_dtype="bfloat16", reduce_dtype="float32")
    """

    def __init__(
        self,
        group: Group,
        shapes: Mapping[str, SupportsIndex | Sequence[SupportsIndex]],
        dtype: Any = "float32",
        *,
        param_dtype: Any = None,
        reduce_dtype: Any = None,
        divide_factor: float | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(group, Group):
            raise TypeError(f"group must be an fsdpc.flat.Group, not {group!r}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        self._group = group
        self._name = f"unit {group._units[None]}" if name is None else name
        self._namesakes = 0 if name is None else group._units[name]
        self._shapes = _shapes(shapes)
        masters = _masters(dtype, self._shapes)
        self._specs = tuple(
            (key, shape, 0, masters[key], None, masters[key] in _arrays.SUMMABLE)
            for key, shape in self._shapes.items()
        )
        self._core, self._layout = self._plan(
            _policy_dtype(param_dtype, "param_dtype"), _policy_dtype(reduce_dtype, "reduce_dtype")
        )
        if divide_factor is not None:
            self._core.set_divisor(_positive(divide_factor, "divide_factor"))
        self._slices = {
            key: _rows(shape, group.rank, group.world_size) for key, shape in self._shapes.items()
        }
        zeros = tuple(
            np.zeros(np.broadcast_to(0, shape)[self._slices[key]].shape, _arrays.find_dtype(master))
            for key, shape, _, master, _, _ in self._specs
        )
        self._shards = _Shards(self._name, self._receive(enumerate(self._core.adopt(zeros))))
        group._units[name] += 1

    @property
    def shards(self) -> "_Shards":
        """This rank's rows of each array, by name: writable views of the buffer that is gathered.

        Assigning to a name copies into its view.

        Example::

            unit.shards["weight"] -= 0.1 * gradient
        """
        return self._shards

    @property
    def slices(self) -> Mapping[str, slice | types.EllipsisType]:
        """Where each shard lies in its whole array. Every rank holds all of a scalar.

        Example::

            unit.shards["weight"] = np.load("weight.npy", mmap_mode="r")[unit.slices["weight"]]
        """
        return types.MappingProxyType(self._slices)

    def load(self, arrays: Mapping[str, Any]) -> None:
        """Copy this rank's rows of some whole arrays into the shards. It does not communicate.

        If it raises, no shard has changed.

        Example::

            unit.load(np.load("checkpoint.npz"))
        """
        rows = {}
        for key, whole in self._read(arrays, "the value of").items():
            what, shard = f"{self._name}: the value of {key}", self._shards[key]
            if whole.shape != self._shapes[key]:
                raise ValueError(
                    f"{what} has shape {whole.shape}, but must have {self._shapes[key]}"
                )
            rows[key] = np.empty_like(shard)
            _arrays.assign(rows[key], whole[self._slices[key]], what)
        for key, values in rows.items():
            self._shards[key] = values

    def gather(self, *, cast: bool = True) -> dict[str, Array]:
        """The whole arrays, in `param_dtype`. Every rank must call it.

        They are views of one new buffer, which lives until the last of them goes. Writing to them
        does not change the shards. With `cast=False` they keep the shards' dtypes.

        Example::

            hidden = inputs @ unit.gather()["weight"].T
            np.savez("checkpoint.npz", **unit.gather(cast=False))
        """
        core, (nbytes, places) = self._core, self._layout
        if not cast:
            core, (nbytes, places) = self._plan(None, None)
            core.adopt(tuple(self._shards.values()))
        memory = _arrays.aligned_bytes(nbytes)
        core.gather(_C.GATHER_FOR_FORWARD, memory)
        return {
            key: np.ndarray(shape, _arrays.find_dtype(dtype), memory, offset)
            for (key, shape), (offset, dtype) in zip(self._shapes.items(), places, strict=True)
        }

    def accumulate(self, gradients: Mapping[str, Any]) -> None:
        """Add whole gradients to a sum, in `reduce_dtype`, that the next `reduce` includes.

        It does not communicate.

        Example::

            for batch in batches:
                unit.accumulate(my_backward(params, batch))
            reduced = unit.reduce({})
        """
        self._hand_in(gradients, sync=False)

    def reduce(self, gradients: Mapping[str, Any]) -> dict[str, Array]:
        """This rank's rows of the mean of the ranks' whole gradients. Every rank must call it.

        Gradients may have any mix of floating-point dtypes, also from rank to rank. One that is
        left out, or None, counts as zero; if every rank leaves it out, so does the result. Results
        have the shards' dtypes, and are views of one new buffer.

        Example::

            for name, gradient in unit.reduce({"weight": d_weight, "bias": d_bias}).items():
                unit.shards[name] -= 0.1 * gradient
        """
        return self._hand_in(gradients, sync=True)

    def __repr__(self) -> str:
        return f"<fsdpc.flat.Unit {self._name!r}: {self._shapes}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Unit cannot be pickled or copied; save dict(unit.shards) instead")

    def _plan(
        self, param_dtype: str | None, reduce_dtype: str | None
    ) -> tuple[_C.Bucket, tuple[int, list[tuple[int, str]]]]:
        core = _C.Bucket(self._group._core, self._name, param_dtype, reduce_dtype)
        core.set_name(self._name, self._namesakes)
        nbytes, places = core.plan(self._specs)
        for _, dtype in places:
            _arrays.find_dtype(dtype)  # so that a missing ml_dtypes shows now
        return core, (nbytes, places)

    def _read(self, arrays: Mapping[str, Any], role: str) -> dict[str, Array]:
        if not isinstance(arrays, Mapping):
            raise TypeError(
                f"{self._name}: expected a dict from names to arrays, not {type(arrays).__name__}"
            )
        for key in arrays:
            if key not in self._shapes:
                raise _unknown(self._name, key, self._shapes)
        return {k: _arrays.view_of(v, f"{self._name}: {role} {k}") for k, v in arrays.items()}

    def _receive(self, capsules: Any) -> dict[str, Array]:
        names = list(self._shapes)
        return {names[i]: _C.array_of(each, _arrays.find_dtype, names[i]) for i, each in capsules}

    def _hand_in(self, gradients: Mapping[str, Any], sync: bool) -> dict[str, Array]:
        if isinstance(gradients, Mapping):
            gradients = {k: v for k, v in gradients.items() if v is not None}
        given = self._read(gradients, "the gradient of")
        for key in given:
            if (dtype := self._shards[key].dtype.name) not in _arrays.SUMMABLE:
                raise ValueError(f"{self._name}: {key} is {dtype}, so it cannot have a gradient")
        names, core = list(self._shapes), self._core
        arrays = tuple(_C.plain_array(given[key]) if key in given else None for key in names)
        core.sync = sync
        try:
            core.start_reduction(arrays)
            capsules = core.finish_reduction((None,) * len(names)) if core.reducing else []
        finally:
            if core.reducing:
                core.reset(False)
        return self._receive(capsules)


class _Shards(Mapping[str, Array]):
    """A unit's shards. A plain dict would let an assignment cut a name off from the buffer."""

    def __init__(self, unit: str, views: dict[str, Array]) -> None:
        self._unit, self._views = unit, views

    def __getitem__(self, name: str) -> Array:
        if name not in self._views:
            raise _unknown(self._unit, name, self._views)
        return self._views[name].view()  # so that setting its shape or flags stays with the caller

    def __setitem__(self, name: str, value: Any) -> None:
        what = f"{self._unit}: the shard of {name}"
        _arrays.assign(self[name], _arrays.view_of(value, what), what)

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return repr(self._views)


# ---- Reading the arguments


def _place(rank: Any, world_size: Any, expects_others: bool) -> tuple[int, int]:
    """The rank and the world size, from the arguments or else the launcher."""
    if rank is None and world_size is None:
        if not (expects_others or "RANK" in os.environ or "WORLD_SIZE" in os.environ):
            return 0, 1
        rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
        if "LOCAL_WORLD_SIZE" in os.environ and _variable("LOCAL_WORLD_SIZE") != world_size:
            raise NotImplementedError(
                f"fsdpc.flat works on one host, and only {os.environ['LOCAL_WORLD_SIZE']} of this "
                f"job's {world_size} ranks are on this one; across hosts, use fully_shard"
            )
    try:
        rank, world_size = operator.index(rank), operator.index(world_size)
    except TypeError:
        raise TypeError(
            f"pass rank and world_size as two ints, or neither, not {rank!r} and {world_size!r}"
        ) from None
    if not 0 <= rank < world_size:
        raise ValueError(f"there is no rank {rank} in a group of {world_size}")
    return rank, world_size


def _variable(name: str) -> int:
    value = os.environ.get(name)
    if value is None or not value.isdecimal():
        raise ValueError(
            f"${name} must be a whole number, but is {'unset' if value is None else repr(value)}; "
            "launch with torchrun, or pass rank and world_size"
        )
    return int(value)


def _launchers_name() -> str:
    if "MASTER_PORT" not in os.environ:
        raise ValueError(
            "the ranks need a name to find each other by; pass the same name= on every rank, or "
            "launch with torchrun"
        )
    parts = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    return ":".join(os.environ[part] for part in parts if part in os.environ)


def _positive(value: Any, what: str) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{what} must be positive and finite, not {value}")
    return float(value)


def _shapes(shapes: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes must be a dict from names to shapes, not {type(shapes).__name__}")
    found = {}
    for key, shape in shapes.items():
        if not isinstance(key, str):
            raise TypeError(f"the names in shapes must be str, not {key!r}")
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        if not all(isinstance(size, int | np.integer) for size in sizes):
            raise TypeError(f"the shape of {key} must be a tuple of ints, not {shape!r}")
        found[key] = tuple(map(int, sizes))
    return found


def _masters(dtype: Any, shapes: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(dtype, Mapping):
        return dict.fromkeys(shapes, _arrays.dtype_name(dtype, "dtype"))
    if dtype.keys() != shapes.keys():
        raise ValueError(f"dtype names {list(dtype)}, but shapes names {list(shapes)}")
    return {key: _arrays.dtype_name(dtype[key], f"the dtype of {key}") for key in shapes}


def _policy_dtype(dtype: Any, what: str) -> str | None:
    name = None if dtype is None else _arrays.dtype_name(dtype, what)
    if name is not None and name not in _arrays.REALS:
        raise ValueError(f"{what} must be one of {', '.join(_arrays.REALS)}, not {name}")
    return name


def _rows(shape: tuple[int, ...], rank: int, world_size: int) -> slice | types.EllipsisType:
    if not shape:
        return ...
    chunk = -(-shape[0] // world_size)
    return slice(min(rank * chunk, shape[0]), min((rank + 1) * chunk, shape[0]))


def _unknown(unit: str, name: object, known: Mapping[str, object]) -> KeyError:
    return KeyError(f"{unit} has no array {name!r}; it has {', '.join(known) or 'none'}")
