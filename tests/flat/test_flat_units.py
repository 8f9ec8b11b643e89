"""Shards, gathers and reductions of fsdpc.flat, against plain NumPy."""

import copy
import itertools
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from processes import in_group

from fsdpc import flat

SHAPES = {"w": (7, 5), "row": (1, 3), "b": (4,), "scalar": (), "none": (0, 3), "deep": (5, 2, 3)}
REALS = [np.float64, np.float32, bfloat16, np.float16]
ROOT = Path(__file__).parents[2]


def values(seed, dtype=np.float32, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {
        name: random.standard_normal(shape, "f").astype(dtype) for name, shape in shapes.items()
    }


def my_rows(whole, group):
    if whole.ndim == 0:
        return whole
    chunk = max(1, -(-len(whole) // group.world_size))
    return whole[[row for row in range(len(whole)) if row // chunk == group.rank]]


def assert_same(found, wanted):
    assert list(found) == list(wanted)
    for name, array in wanted.items():
        assert type(found[name]) is np.ndarray
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def mean(gradients, name, reduce, master, factor):
    wide = np.float64 if reduce is np.float64 else np.float32
    total = sum(each[name].astype(reduce).astype(wide) for each in gradients if name in each)
    return np.asarray(total / wide(factor)).astype(reduce).astype(master)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_shards_are_rows_of_the_whole_and_gather_in_the_policys_dtype(world):
    def check(group):
        for master, param in itertools.product(REALS, [None, *REALS]):
            unit, whole = flat.Unit(group, SHAPES, master, param_dtype=param), values(0, master)
            assert_same(unit.gather(cast=False), {k: np.zeros_like(v) for k, v in whole.items()})
            unit.load(whole)
            assert_same(unit.shards, {k: my_rows(v, group) for k, v in whole.items()})
            assert_same(unit.shards, {k: v[unit.slices[k]] for k, v in whole.items()})
            assert_same(unit.gather(), {k: v.astype(param or master) for k, v in whole.items()})
            assert_same(unit.gather(cast=False), whole)

    in_group(check, world)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_gradients_of_any_mix_of_dtypes_reduce_to_their_mean(world):
    def gradients(rank):
        pairs = enumerate(values(rank).items())
        return {name: array.astype(REALS[(rank + i) % 4]) for i, (name, array) in pairs}

    def check(group):
        everyones = [gradients(rank) for rank in range(world)]
        for master, reduce, factor in itertools.product(REALS, REALS, [None, 8]):
            unit = flat.Unit(group, SHAPES, master, reduce_dtype=reduce, divide_factor=factor)
            means = {k: mean(everyones, k, reduce, master, factor or world) for k in SHAPES}
            wanted = {k: my_rows(v, group) for k, v in means.items()}
            assert_same(unit.reduce(everyones[group.rank]), wanted)

    in_group(check, world)


def test_a_unit_larger_than_the_shared_memory_streams_through():
    shapes = {"big": (3001, 2003)}

    def check(group):
        unit = flat.Unit(group, shapes, param_dtype="bfloat16", reduce_dtype="float32")
        whole = values(0, shapes=shapes)["big"]
        unit.load({"big": whole})
        assert_same(unit.gather(), {"big": whole.astype(bfloat16)})
        reduced = unit.reduce({"big": whole * (3 if group.rank else -1)})
        assert_same(reduced, {"big": my_rows((whole * 3 - whole) / 2, group)})

    in_group(check, 2)


def test_a_missing_gradient_is_zero_unless_every_rank_lacks_it():
    def check(group):
        unit, ones = flat.Unit(group, {"a": 2, "b": 2, "c": 2}), np.ones(2, "f")
        given = {"a": ones, "b": ones, "c": None} if group.rank else {"a": ones}
        assert_same(unit.reduce(given), {"a": ones[:1], "b": ones[:1] / 2})
        assert unit.reduce({}) == {}
        nothing = flat.Unit(group, {})
        assert nothing.gather() == nothing.reduce({}) == {}

    in_group(check, 2)


def test_accumulated_gradients_join_the_next_reduction_only():
    def check(group):
        unit = flat.Unit(group, {"a": 2, "b": 2}, param_dtype=bfloat16, reduce_dtype="float32")
        reused = np.full(2, 256, bfloat16)
        unit.accumulate({"a": reused, "b": reused})
        reused[:] = 1  # which a bf16 sum would lose
        for _ in range(group.rank):
            unit.accumulate({"a": reused})
        assert_same(unit.reduce({"a": reused}), {"a": np.float32([257.5]), "b": np.float32([256])})
        assert_same(unit.reduce({"a": reused}), {"a": np.float32([1])})

    in_group(check, 2)


def test_other_dtypes_are_gathered_as_they_are():
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128 float32"
    whole = {name: np.arange(5).astype(name) for name in names.split()}

    def check(group):
        dtypes = {name: name for name in whole}
        unit = flat.Unit(group, dict.fromkeys(whole, 5), dtypes, param_dtype="float16")
        unit.load(whole)
        assert_same(unit.gather(), {**whole, "float32": np.arange(5, dtype="float16")})
        reduced = unit.reduce({"complex64": np.full(5, 1 + 2j * group.rank, "complex64")})
        assert_same(reduced, {"complex64": my_rows(np.full(5, 1 + 1j, "complex64"), group)})
        small = flat.Unit(group, {"q": 5}, "float8_e4m3fn")
        small.load({"q": np.arange(5.0)})
        assert_same(small.gather(), {"q": np.arange(5.0).astype(float8_e4m3fn)})

    in_group(check, 2)


def test_every_way_of_writing_a_shard_reaches_the_next_gather():
    unit = flat.Unit(flat.Group(), {"w": (2, 2), "s": ()})
    view = unit.shards["w"]
    unit.shards["w"] = np.arange(4).reshape(2, 2)
    unit.shards["w"] += 10
    unit.shards["w"][0, 0] = -1
    unit.shards["w"] = view.T
    view[1, 1] = 7
    unit.shards["s"] = 2
    unit.shards["s"] *= 3
    assert_same(unit.gather(), {"w": np.float32([[-1, 12], [11, 7]]), "s": np.array(6, "f")})


def test_a_unit_can_be_saved_and_loaded(tmp_path):
    group = flat.Group()
    first, second = (flat.Unit(group, SHAPES, param_dtype="bfloat16") for _ in range(2))
    first.load(values(0))
    np.savez(tmp_path / "saved.npz", **first.gather(cast=False))
    with np.load(tmp_path / "saved.npz") as saved:
        second.load(saved)
    assert_same(second.shards, values(0))


def test_by_default_gradients_are_summed_in_the_dtype_of_the_shards():
    unit = flat.Unit(flat.Group(), {"w": 2}, param_dtype="bfloat16")
    unit.accumulate({"w": np.array([256, 1], bfloat16)})
    assert_same(unit.reduce({"w": np.float32([1, 256])}), {"w": np.float32([257, 257])})


def test_ranks_that_disagree_all_raise_and_can_go_on():
    def check(group):
        with pytest.raises(RuntimeError, match=r"shape of w is \(4,\) on rank 0 but \(5,\) on"):
            flat.Unit(group, {"w": 4 + group.rank}).gather()
        with pytest.raises(RuntimeError, match="param_dtype is None on rank 0 but float16 on"):
            flat.Unit(group, {"w": 4}, param_dtype="float16" if group.rank else None).gather()
        for name in (None, "block"):
            twins = [flat.Unit(group, {"w": 4}, name=name) for _ in range(2)]
            with pytest.raises(RuntimeError, match="the ranks have diverged"):
                twins[group.rank].gather()
        unit = twins[0]
        with pytest.raises(RuntimeError, match="rank 1 is at the gradient reduction of block"):
            unit.reduce({"w": np.ones(4, "f")}) if group.rank else unit.gather()
        if group.rank:
            with pytest.raises(ValueError, match="has shape"):
                unit.reduce({"w": np.ones(3, "f")})
        assert_same(unit.reduce({"w": np.ones(4, "f")}), {"w": np.ones(2, "f")})

    in_group(check, 2)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"group": None}, TypeError, "group must be an fsdpc.flat.Group"),
        ({"shapes": [(2, 3)]}, TypeError, "shapes must be a dict"),
        ({"shapes": {1: (2,)}}, TypeError, "names in shapes must be str"),
        ({"shapes": {"w": (2.0,)}}, TypeError, "shape of w must be a tuple of ints"),
        ({"shapes": {"w": np.ones((2, 3))}}, TypeError, "shape of w must be a tuple of ints"),
        ({"shapes": {"w": (-1, 3)}}, ValueError, "parameter w: its size -1 is out of range"),
        ({"shapes": {"w": (1 << 40, 1 << 40)}}, ValueError, "out of range"),
        ({"shapes": {"w": (1,) * 17}}, NotImplementedError, "17 dimensions"),
        ({"dtype": None}, TypeError, "dtype must be a dtype"),
        ({"dtype": "fp32"}, TypeError, "dtype must be a dtype or the name of one, not 'fp32'"),
        ({"dtype": object}, NotImplementedError, "does not support the dtype object"),
        ({"dtype": {"v": "float32"}}, ValueError, r"dtype names \['v'\], but shapes names \['w'\]"),
        ({"param_dtype": "int8"}, ValueError, "param_dtype must be one of"),
        ({"reduce_dtype": complex}, ValueError, "reduce_dtype must be one of"),
        ({"divide_factor": 0}, ValueError, "divide_factor must be positive"),
        ({"divide_factor": "2"}, TypeError, "divide_factor must be a number"),
        ({"name": 3}, TypeError, "name must be a str"),
    ],
)
def test_a_bad_declaration_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        flat.Unit(**{"group": flat.Group(), "shapes": {"w": (2, 3)}, **arguments})


def test_a_unit_that_does_not_fit_in_memory_is_refused():
    def check(group):
        with pytest.raises(MemoryError, match="allocate"):
            flat.Unit(group, {"w": (1 << 50,)})

    # After a failure, glibc moves the thread to another heap, which later tests would inherit.
    in_group(check, 1)


@pytest.mark.parametrize("method", ["load", "accumulate", "reduce"])
@pytest.mark.parametrize(
    "bad, error, message",
    [
        ({"v": np.ones(2)}, KeyError, "mine has no array 'v'; it has ok, w, n"),
        ({"w": [1.0, 2.0]}, TypeError, "of w must be a NumPy array or have __dlpack__"),
        ({"w": np.ones(1)}, ValueError, r"of w has shape \(1,\), but must have \(2,\)"),
        ({"w": np.ones(2, complex)}, ValueError, "w is .*complex128"),
        ({"w": np.array(["a", "b"])}, ValueError, "of w (is <U1|has a dtype that)"),
        ({"w": np.ones(2, object)}, ValueError, "of w (is object|has a dtype that)"),
        ({"w": np.ma.ones(2)}, TypeError, "of w is a masked array"),
        ({"n": np.ones(2)}, ValueError, "n is (float64, which cannot|int32, so it cannot)"),
    ],
)
def test_a_bad_array_is_refused_and_changes_nothing(method, bad, error, message):
    dtypes = {"ok": "float64", "w": "bfloat16", "n": "int32"}
    unit = flat.Unit(flat.Group(), dict.fromkeys(dtypes, 2), dtypes, name="mine")
    with pytest.raises(error, match=message):
        getattr(unit, method)({"ok": np.ones(2), **bad})
    assert not unit.shards["ok"].any() and unit.reduce({}) == {}


def test_other_misuse_is_explained():
    group = flat.Group()
    unit = flat.Unit(group, {"w": 2, "n": 1}, {"w": "float32", "n": "int8"})
    with pytest.raises(TypeError, match="expected a dict from names to arrays, not list"):
        unit.reduce([np.ones(2)])
    with pytest.raises(ValueError, match="w is float32, but its gradient is int64"):
        unit.reduce({"w": np.arange(2)})
    with pytest.raises(ValueError, match=r"the shard of w has shape \(\), but must have \(2,\)"):
        unit.shards["w"] = 0.0
    with pytest.raises(ValueError, match="the shard of n holds numbers that do not fit in int8"):
        unit.shards["n"] = np.array([300])
    unit.shards["n"] = np.array([100])
    assert unit.gather()["n"] == 100
    with pytest.raises(KeyError, match="has no array 'v'"):
        unit.shards["v"] = np.ones(2)
    for thing, duplicate in itertools.product([group, unit], [pickle.dumps, copy.deepcopy]):
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            duplicate(thing)


def test_the_example_learns_and_matches_one_process():
    command = [sys.executable, ROOT / "examples/train_numpy.py"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    first, *_, last = map(float, re.findall(r"loss (\S+)", run.stdout))
    assert last < first / 3
    assert float(run.stdout.split()[-1]) < 1e-5
