"""Every device and every transport against the reference, at the level of the extension.

The reference is torch's own arithmetic on the CPU, by the formula in oracle.py. Tensors are made on
the CPU, and `Placed` copies them to the device under test, between sentinels.
"""

import itertools
import math
import os

import backends
import pytest
import torch
import torch.distributed as dist
from oracle import BF16, FP16, FP32, FP64, added, reduced, reduced_range, rounded, shard_of
from ranks import run_ranks

from fsdpc import _C
from fsdpc._comm.comm import Comm
from fsdpc._compat import devices
from fsdpc._compat.tensors import dtype_name as name

REALS = [FP64, FP32, BF16, FP16]
COMPLEX = [torch.complex128, torch.complex64]
MOVED = [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
BITS = {8: torch.int64, 4: torch.int32, 2: torch.int16}
SENTINEL = 0xA5
# Around the widths of a vector, a warp, a block and a tile.
COUNTS = [0, 1, 7, 8, 9, 31, 32, 33, 255, 257, 1025, 4096, 8199]


def device_under_test():
    if backends.current.device == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class Placed:
    """A copy of a tensor on the device under test, `offset` elements past an aligned address."""

    def __init__(self, tensor, offset=0):
        start = 256 + offset * tensor.itemsize
        self.inside = slice(start, start + tensor.nbytes)
        size = (self.inside.stop + 256,)
        self.room = torch.full(size, SENTINEL, dtype=torch.uint8, device=device_under_test())
        self.tensor = self.room[self.inside].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def read(self):
        room = self.room.cpu()
        around = torch.cat([room[: self.inside.start], room[self.inside.stop :]])
        assert around.eq(SENTINEL).all(), "a sentinel was overwritten"
        return self.tensor.cpu()


def as_bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def as_real(tensor):
    return torch.view_as_real(tensor) if tensor is not None and tensor.is_complex() else tensor


def assert_cast(got, source):
    """Signed zeros count. Torch's NaNs vary with its code path, and ours is the positive one."""
    if got.dtype == source.dtype:
        assert torch.equal(as_bytes(got), as_bytes(source))
        return
    got, want = as_real(got), as_real(rounded(source, got.dtype))
    bits = BITS[want.itemsize]
    positive_nan = got.isnan() & (got.view(bits) > 0)
    wrong = torch.where(want.isnan(), ~positive_nan, got.view(bits) != want.view(bits))
    assert not wrong.any(), f"got {got[wrong][:4]}, want {want[wrong][:4]} from {source.dtype}"


def assert_within(got, low, high, what):
    assert (got.dtype, got.shape) == (low.dtype, low.shape), what
    wrong = ~torch.where(low.isnan(), got.isnan(), (low <= got) & (got <= high))
    assert not wrong.any(), f"{what}: got {got[wrong][:4]}, want {low[wrong][:4]}"


def any_bits(shape, dtype):
    """They include subnormals, infinities and NaNs with a payload."""
    size = (math.prod(shape) * dtype.itemsize + 16,)
    values = torch.randint(2 if dtype == torch.bool else 256, size, dtype=torch.uint8).view(dtype)
    return values[: math.prod(shape)].view(shape)


def any_magnitude(shape, dtype, largest=18):
    """From fp16's subnormals to past its overflow, by default."""
    values = torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else FP64)
    return (values * 2.0 ** torch.randint(-26, largest, shape)).to(dtype)


def on_rank(test, world, *args):
    """Run `test(rank, world, *args)` where every rank draws the same values, on the CPU."""
    __tracebackhide__ = True

    def main(rank, world):
        torch.manual_seed(world)
        with torch.device("cpu"):
            test(rank, world, *args)

    run_ranks(main, world, timeout=120)


# ---- Devices


def on_every_device(test):
    """Run `test(device)` on each variant of the CPU kernels, on the doubles, and on a card."""

    def on_this_backend(rank, world):
        if backends.current.device == "cpu":
            for variant in _C.cpu_variants():
                test(_C.Device(variant))
        else:
            test(devices.open_device(device_under_test()))

    @pytest.mark.backends("shm", "double-nccl", "cuda")
    def launch():
        on_rank(on_this_backend, 1)

    return launch


def check_cast(device, source, dtype, offsets=(0, 0)):
    target = Placed(torch.ones(source.shape, dtype=dtype), offsets[0])
    device.convert(target.tensor, Placed(source, offsets[1]).tensor)
    assert_cast(target.read(), source)


def check_sum(device, terms, earlier, reduce, divisor, accumulate, offsets=(0, 0)):
    target = Placed(earlier, offsets[0])
    sources = tuple(Placed(term, offsets[1]).tensor for term in terms)
    device.sum(target.tensor, sources, name(reduce), divisor, accumulate)
    earlier = as_real(earlier)
    terms = [as_real(term) for term in terms] or [torch.zeros_like(earlier)]
    mean = reduced(terms, reduce.to_real(), earlier.dtype, divisor)
    want = added(earlier if accumulate else None, mean)
    what = f"{device.name}: {[term.dtype for term in terms]} in {reduce} over {divisor}"
    assert_within(as_real(target.read()), want, want, what)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@on_every_device
def test_every_16_bit_value_casts_as_in_torch(device):
    for source, target in itertools.product([BF16, FP16], REALS):
        check_cast(device, every_value(source), target)


@on_every_device
def test_every_tie_and_its_neighbours_round_as_in_torch(device):
    for source, target in itertools.product([FP32, FP64], [BF16, FP16]):
        exact = every_value(target).double()
        exact = exact[exact.isfinite()].sort().values
        beyond = 2 * exact[-1:] - exact[-2:-1]  # the tie with this one is where infinity begins
        grid = torch.cat([-beyond, exact, beyond])
        ties = ((grid[1:] + grid[:-1]) / 2).to(source)
        infinity = torch.tensor([math.inf], dtype=source)
        special = torch.tensor([math.nan, 1e38, 3.4e38, 1e-45, 1e-40, -0.0], dtype=source)
        near = [ties.nextafter(infinity), ties.nextafter(-infinity), infinity, -infinity, special]
        check_cast(device, torch.cat([exact.to(source), ties, *near]), target)


@on_every_device
def test_random_bits_cast_as_in_torch(device):
    for source, target in [*itertools.product([FP32, FP64], REALS), COMPLEX, COMPLEX[::-1]]:
        check_cast(device, any_bits((1 << 18,), source), target)


@on_every_device
def test_casts_write_only_their_elements_at_any_size_and_alignment(device):
    pairs = [*itertools.product(REALS, REALS), *((dtype, dtype) for dtype in MOVED + COMPLEX)]
    for (source, target), count in itertools.product(pairs, COUNTS):
        for offsets in (0, 0), (1, 0), (0, 3), (2, 2):
            check_cast(device, any_bits((count,), source), target, offsets)


@on_every_device
def test_sums_write_only_their_elements_at_any_size_and_alignment(device):
    for source, master, count in itertools.product(REALS, REALS, COUNTS):
        terms = [any_magnitude((count,), source) for _ in range(min(2, device.max_terms))]
        for offsets in (0, 0), (1, 0), (0, 3):
            earlier = any_magnitude((count,), master)
            check_sum(device, terms, earlier, FP32, 2, count % 2 == 1, offsets)


@on_every_device
def test_a_sum_of_nothing_is_zero_at_any_size_and_alignment(device):
    for dtype, count, offset in itertools.product(REALS, COUNTS, [0, 1]):
        for divisor, accumulate in itertools.product([8, 3], [False, True]):
            earlier = any_bits((count,), dtype)
            check_sum(device, [], earlier, FP32, divisor, accumulate, (offset, 0))


@on_every_device
def test_a_sum_may_replace_its_term(device):
    for dtype, count, offset in itertools.product(REALS + COMPLEX, [1, 33, 4096, 8199], [0, 1]):
        term = torch.cat([any_magnitude((count,), dtype), any_bits((count // 4,), dtype)])
        reduces = COMPLEX if dtype.is_complex else [dtype, FP32, BF16]
        for reduce, (divisor, accumulate) in itertools.product(reduces, [(8, 0), (3, 0), (3, 1)]):
            place = Placed(term, offset)
            device.sum(place.tensor, (place.tensor,), name(reduce), divisor, accumulate)
            mean = reduced([as_real(term)], reduce.to_real(), dtype.to_real(), divisor)
            want = added(as_real(term) if accumulate else None, mean)
            what = f"{device.name}: {dtype} in {reduce} over {divisor}"
            assert_within(as_real(place.read()), want, want, what)


@on_every_device
def test_sums_in_16_bits_cross_tiles_at_any_alignment(device):
    for half, offsets in itertools.product([BF16, FP16], [(0, 0), (1, 0), (0, 3)]):
        for source, master in itertools.product([half, FP32], repeat=2):
            term, earlier = any_magnitude((8199,), source), any_magnitude((8199,), master)
            for divisor, accumulate in (8, False), (3, True):
                check_sum(device, [term], earlier, half, divisor, accumulate, offsets)


@on_every_device
def test_sums_follow_the_documented_formula(device):
    several = [[FP32, FP32], [BF16, FP32, FP16], [FP16, FP64, BF16, FP64]]
    cases = [
        *itertools.product([[], *([dtype] for dtype in REALS), *several], REALS, REALS),
        *itertools.product([[], COMPLEX[:1], COMPLEX[1:], COMPLEX], COMPLEX, COMPLEX),
    ]
    for dtypes, reduce, master in cases:
        if len(dtypes) > device.max_terms:
            continue
        terms = [
            torch.cat([any_magnitude((800,), dtype), any_bits((200,), dtype)]) for dtype in dtypes
        ]
        earlier = any_magnitude((1000,), master)
        for divisor, accumulate in itertools.product([1, 8, 3, 0.1], [False, True]):
            check_sum(device, terms, earlier, reduce, divisor, accumulate)


@on_every_device
def test_a_divisor_beyond_fp32_still_divides(device):
    target, source = Placed(torch.ones(40)), Placed(torch.full((40,), 2.0**100))
    device.sum(target.tensor, (source.tensor,), "float32", 2.0**200, False)
    assert torch.equal(target.read(), torch.full((40,), 2.0**-100))


# ---- Transports

SHAPES = [(12, 33), (5, 71), (1, 300), (0, 3), (4, 0), (), (2,), (3, 7, 5), (1031,), (2, 1, 3, 2)]
# In fp32 it is gathered in place at every world size, and outgrows a slot of shared memory on two.
LARGE = (12, 44_000)
POLICIES = [(None, None), (BF16, FP32), (FP16, None), (FP32, BF16), (FP64, FP64)]


def connect(rank, world):
    variants = _C.cpu_variants()  # the ranks of a job may have different processors
    os.environ["FSDPC_CPU_KERNELS"] = variants[rank % len(variants)]
    ranks = Comm(dist.group.WORLD, device_under_test())
    ranks.connect()
    assert ranks.core.transport == (backends.current.transport if world > 1 else "none")
    assert ranks.core.gathers_in_place == (backends.current.gather == "direct" and world > 1)
    return ranks


def dim_of(whole):
    """Parameters with more than two dimensions are sharded on a later one."""
    return max(0, whole.ndim - 2)


class Unit:
    """A unit of the extension, beside its whole parameters."""

    def __init__(self, ranks, wholes, param=None, reduce=None):
        self.ranks, self.wholes = ranks, wholes
        self.reduce = reduce
        policy = [dtype and name(dtype) for dtype in (param, reduce)]
        self.core = _C.Bucket(ranks.core, "unit", *policy)
        specs = [
            (
                f"p{i}",
                tuple(whole.shape),
                dim_of(whole),
                name(whole.dtype),
                None,
                whole.dtype not in MOVED,
            )
            for i, whole in enumerate(wholes)
        ]
        self.bytes, places = self.core.plan(tuple(specs))
        self.offsets = [offset for offset, _ in places]
        self.computes = [param if param and w.dtype in REALS else w.dtype for w in wholes]
        shards = tuple(Placed(self.share(whole), 1).tensor for whole in wholes)
        self.shards = [torch.from_dlpack(capsule) for capsule in self.core.adopt(shards)]

    def share(self, whole):
        if whole.ndim == 0:
            return whole
        rows = shard_of(whole.movedim(dim_of(whole), 0), self.ranks.rank, self.ranks.world)
        return rows.movedim(0, dim_of(whole))

    def start_gather(self):
        self.gathered = Placed(torch.full((self.bytes,), SENTINEL, dtype=torch.uint8))
        if self.ranks.core.overlaps:
            self.core.prefetch(_C.GATHER_FOR_FORWARD, self.gathered.tensor)

    def check_gather(self):
        self.core.gather(_C.GATHER_FOR_FORWARD, self.gathered.tensor)
        gathered = self.gathered.read()
        for whole, offset, dtype in zip(self.wholes, self.offsets, self.computes, strict=True):
            place = gathered[offset : offset + whole.numel() * dtype.itemsize]
            assert_cast(place.view(dtype).view(whole.shape), whole)
            place.fill_(SENTINEL)
        assert gathered.eq(SENTINEL).all(), "the padding between parameters was overwritten"
        for whole, shard in zip(self.wholes, self.shards, strict=True):
            assert_cast(shard.cpu(), self.share(whole))
        self.core.release()

    def start_reduction(self, gradients, factor):
        """`gradients[parameter][rank]` is a tensor or None."""
        self.gradients, self.factor = gradients, factor
        self.core.set_divisor(factor)
        mine = [of_ranks[self.ranks.rank] for of_ranks in gradients]
        sent = tuple(g if g is None else Placed(g, i % 2).tensor for i, g in enumerate(mine))
        self.core.start_reduction(sent)
        for tensor, gradient in zip(sent, mine, strict=True):
            if gradient is not None:
                assert_cast(tensor.cpu(), gradient)
                if self.core.in_flight:  # autograd frees them at this point
                    tensor.fill_(math.nan)

    def check_reduction(self, accumulating=()):
        before = {i: self.share(any_magnitude_like(self.wholes[i])) for i in accumulating}
        earlier = {i: Placed(value, i % 3) for i, value in before.items()}
        places = [earlier[i].tensor if i in earlier else None for i in range(len(self.wholes))]
        results = dict(self.core.finish_reduction(tuple(places)))
        for i, (whole, of_ranks) in enumerate(zip(self.wholes, self.gradients, strict=True)):
            assert (i in results) == any(gradient is not None for gradient in of_ranks)
            if i not in results:
                if i in earlier:
                    assert_cast(earlier[i].read(), before[i])
                continue
            reduce = self.reduce if self.reduce and whole.dtype in REALS else whole.dtype
            terms = [g if g is None else as_real(self.share(g)) for g in of_ranks]
            bounds = reduced_range(terms, reduce.to_real(), whole.dtype.to_real(), self.factor)
            got = earlier[i].read() if i in earlier else torch.from_dlpack(results[i]).cpu()
            low, high = (added(as_real(before.get(i)), bound) for bound in bounds)
            assert_within(as_real(got), low, high, f"{whole.dtype} {whole.shape} in {reduce}")


def any_magnitude_like(whole):
    return any_magnitude(whole.shape, whole.dtype, largest=10)


def gradients_of(whole, world, turn):
    """Each rank's, in a dtype of its own; some ranks or all may have none.

    An element is special on one rank at most, so its class does not depend on the order of the sum.
    """
    if whole.dtype in MOVED or turn % 7 == 6:
        return [None] * world
    gradients = []
    for rank in range(world):
        dtypes = COMPLEX if whole.is_complex() else REALS
        dtype = dtypes[(turn + rank) % len(dtypes)]
        gradient = any_magnitude(whole.shape, dtype, largest=10)
        limits = torch.finfo(dtype)
        special = [math.nan, math.inf, -math.inf, limits.max, -0.0, limits.smallest_normal / 4]
        places = as_real(gradient).view(-1)[1 + rank :: 2 * world][: len(special)]
        places.copy_(torch.tensor(special[: len(places)], dtype=FP64))
        gradients.append(None if (turn + rank) % 5 == 4 else gradient)
    return gradients


def mixed_unit(ranks, turn):
    """Every shape, in dtypes that shift with `turn`, under that turn's policy."""
    dtypes = itertools.islice(itertools.cycle(REALS + COMPLEX[turn % 2 :][:1]), turn, None)
    wholes = [any_bits(shape, dtype) for shape, dtype in zip(SHAPES, dtypes, strict=False)]
    wholes += [
        any_bits(SHAPES[(2 * turn + i) % len(SHAPES)], dtype) for i, dtype in enumerate(MOVED)
    ]
    return Unit(ranks, wholes, *POLICIES[turn])


def check_gathers(ranks):
    for turn in range(len(POLICIES)):
        unit = mixed_unit(ranks, turn)
        unit.start_gather()
        unit.check_gather()


def check_reductions(ranks):
    for turn in range(len(POLICIES)):
        unit = mixed_unit(ranks, turn)
        for step, factor in enumerate([ranks.world, 0.3]):
            wholes = enumerate(unit.wholes, start=turn + 3 * step)
            unit.start_reduction([gradients_of(w, ranks.world, i) for i, w in wholes], factor)
            unit.check_reduction(accumulating=range(step, len(SHAPES), 2))


def check_large_jobs_beside_each_other(ranks):
    shapes = [(3,), LARGE, (LARGE[0] + 1, 9_001)]
    first, second = (Unit(ranks, [any_bits(s, FP32) for s in shapes], p) for p in (FP32, BF16))
    gradients = [gradients_of(second.wholes[0], ranks.world, 0), [None] * ranks.world]
    gradients.append(gradients_of(second.wholes[2], ranks.world, 1))
    first.start_gather()
    second.start_gather()
    second.start_reduction(gradients, ranks.world)
    second.check_reduction()
    second.check_gather()
    first.check_gather()


def check_that_fp16_has_headroom(ranks):
    gradient = torch.tensor([49152.0, -49152.0] * 20, dtype=FP16)
    unit = Unit(ranks, [torch.zeros(40)], FP16)
    unit.start_reduction([[gradient] * ranks.world], ranks.world)
    ((_, result),) = unit.core.finish_reduction((None,))
    assert torch.equal(torch.from_dlpack(result).cpu(), unit.share(gradient).float())


def check_all_reduces(ranks):
    for dtype, count in itertools.product(REALS + COMPLEX, [0, 1, 33, 1031]):
        terms = torch.randint(-30, 30, (ranks.world, count)).to(dtype)  # every sum is exact
        terms = terms * (1 + 2j) if dtype.is_complex else terms
        mine = Placed(terms[ranks.rank], 1)
        ranks.core.all_reduce(mine.tensor)
        assert torch.equal(mine.read(), terms.sum(0))

    mine = Placed(torch.randn(ranks.world, 1000)[ranks.rank])
    ranks.core.all_reduce(mine.tensor)
    results = [torch.empty(1000) for _ in range(ranks.world)]
    dist.all_gather(results, mine.read())
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.backends(*backends.ALL)
@pytest.mark.parametrize(
    "world", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)], ids="world{}".format
)
def test_a_transport_moves_and_sums_as_the_reference_does(world):
    def body(rank, world):
        ranks = connect(rank, world)
        check_gathers(ranks)
        check_reductions(ranks)
        check_large_jobs_beside_each_other(ranks)
        check_that_fp16_has_headroom(ranks)
        check_all_reduces(ranks)

    on_rank(body, world)
