"""What sharded training must compute, worked out on a plain model with no communication.

Every rank replays every rank's batch and applies the documented formula. That formula fixes each
rounding, so results are compared bit for bit unless a test says why they cannot be.

One thing is left open on GPUs: the order in which NCCL adds three or more ranks' terms. There a
gradient must lie between the least and the greatest result of any order.
"""

import copy
import dataclasses
import itertools

import backends
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

import fsdpc

FP64, FP32, BF16, FP16 = torch.float64, torch.float32, torch.bfloat16, torch.float16

# A few fp32 roundings, relative to a tensor's largest entry. One fp16 rounding costs about 5e-4
# and one bf16 rounding 4e-3.
FP32_ROUNDING = 2e-6


def rounded(tensor, dtype):
    """The engine's cast. From fp64 to 16 bits it goes by fp32, as torch's does up to 2.14."""
    if tensor is not None and tensor.dtype == FP64 and dtype in (BF16, FP16):
        tensor = tensor.to(FP32)
    return tensor if tensor is None else tensor.to(dtype)


def reduced(gradients, reduce, master, factor=None):
    """The contribution to a gradient of one reduction of `gradients`: one per rank, or None."""
    present = [rounded(g, reduce) for g in gradients if g is not None]
    if not present:
        return None
    total = torch.zeros_like(present[0], dtype=torch.promote_types(reduce, FP32))
    for gradient in present:
        total += gradient
    total /= torch.full_like(total, factor or len(gradients))
    return rounded(total.to(reduce), master)


def reduced_range(gradients, reduce, master, factor=None):
    """The least and the greatest that `reduced` may be on the rank's backend."""
    result = reduced(gradients, reduce, master, factor)
    world = len(gradients)
    if result is None or world == 1 or not backends.current.sums_in_collectives:
        return result, result
    headroom = 2 ** (world - 1).bit_length() if reduce == FP16 else 1
    terms = [rounded(g, reduce) / headroom for g in gradients if g is not None]
    wide = torch.promote_types(reduce, FP32)
    # Rings and trees round at each addition; NVLink's switches add in fp32 and round once.
    totals = torch.stack([*_sums(terms), *_sums([term.to(wide) for term in terms])])
    totals = totals.to(reduce).to(wide)
    totals /= torch.full_like(totals, (factor or world) / headroom)
    results = rounded(totals.to(reduce), master)
    return results.amin(0), results.amax(0)


def _sums(terms):
    """The sum of `terms` by every order and grouping of additions."""
    if len(terms) == 1:
        yield terms[0]
    for i, j in itertools.combinations(range(len(terms)), 2):
        yield from _sums([terms[i] + terms[j], *terms[:i], *terms[i + 1 : j], *terms[j + 1 :]])


def added(total, term):
    """`total + term`, where None stands for no gradient."""
    if total is None or term is None:
        return term if total is None else total
    return total + term


def shard_of(whole, rank, world):
    """The rows of `whole` that `rank` holds. The last ranks may hold few, or none."""
    rows = -(-len(whole) // world)
    return whole[rank * rows : (rank + 1) * rows]


def assert_same(got, want, what="tensor", tolerance=0.0):
    """Same dtype, shape and values, of two tensors or two containers of them.

    `tolerance` is for tensors only, and is relative to the largest entry of `want`.
    """
    __tracebackhide__ = True
    if got is None or want is None:
        assert got is want, f"{what}: got {got}, want {want}"
        return
    if isinstance(want, torch.Tensor) and got.dtype == want.dtype and torch.equal(got, want):
        return  # the common case, at a fraction of assert_close's cost
    atol = tolerance * want.abs().max().item() if tolerance and want.numel() else 0.0
    torch.testing.assert_close(
        got, want, rtol=0.0, atol=atol, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


@torch.no_grad()
def assert_shard_of(got, whole, what="tensor", tolerance=0.0):
    """`got` is a plain DTensor that holds this rank's rows of `whole`, or both are None."""
    __tracebackhide__ = True
    if got is None or whole is None:
        assert got is whole, f"{what}: got {got}, want {whole}"
        return
    assert type(got) is DTensor, what
    assert (got.shape, got.dtype, got.placements) == (whole.shape, whole.dtype, (Shard(0),)), what
    mesh = got.device_mesh
    want = shard_of(whole, mesh.get_local_rank(), mesh.size())
    assert_same(got.to_local(), want, what, tolerance)


def batch(rank, index, shape=(4, 8), dtype=FP32):
    """The input of `rank` for batch number `index`."""
    generator = torch.Generator().manual_seed(1000 * index + rank + 1)
    values = torch.randn(shape, generator=generator, dtype=FP64, device="cpu")
    return values.to(torch.get_default_device(), dtype)


def score(output):
    """A loss whose gradient uses every bit of its dtype."""
    return (output.to(torch.promote_types(output.dtype, FP32)) - 0.3).square().mean()


def batch_loss(model, rank, index):
    return score(model(batch(rank, index)))


@dataclasses.dataclass
class Rule:
    """How the oracle treats one parameter. Tests edit it to state what they expect."""

    unit: str
    compute: torch.dtype
    reduce: torch.dtype | None  # None: the dtype of its gradient
    factor: float | None = None  # None: the number of ranks
    sync: bool = True
    recast: torch.dtype | None = None  # what forward casts the gathered parameter to


class Oracle:
    """A whole model in its master dtypes, and one replica per rank in the compute dtypes."""

    def __init__(self, model, world):
        self.model = copy.deepcopy(model)
        for original, p in zip(model.parameters(), self.model.parameters(), strict=True):
            if original.grad_dtype is not original.dtype:  # which a copy loses
                p.grad_dtype = original.grad_dtype
        self.replicas = [copy.deepcopy(model) for _ in range(world)]
        self.rules = {}
        self.greatest = {}  # by name: the most that an unchecked gradient may be, if not .grad
        self.every_order = True  # whether to work that out
        self._unsynced = {}

    def add_unit(self, unit, policy):
        """Apply `policy` to the submodule named `unit`, less what earlier units have claimed."""
        for name, p in self.model.get_submodule(unit).named_parameters(prefix=unit):
            rule = Rule(unit, policy.param_dtype or p.dtype, policy.reduce_dtype)
            self.rules.setdefault(name, rule)
        for replica in self.replicas:
            module = replica.get_submodule(unit)
            if policy.param_dtype and policy.cast_forward_inputs:
                module.register_forward_pre_hook(
                    lambda _, *inputs: _cast(inputs, policy.param_dtype), with_kwargs=True
                )
            if policy.output_dtype:
                module.register_forward_hook(lambda _, __, out: _cast(out, policy.output_dtype))

    def expect(self, *units, **changes):
        """Change the rules of the parameters that belong to `units`, or of all of them."""
        for name, rule in self.rules.items():
            if not units or rule.unit in units:
                self.rules[name] = dataclasses.replace(rule, **changes)

    def replica(self, rank):
        """The model of `rank`, holding the current weights in their compute dtypes."""
        for name, p in self.replicas[rank].named_parameters():
            master, rule = self.model.get_parameter(name), self.rules[name]
            p.grad = None
            p.data = rounded(master.detach(), rule.compute).clone().to(rule.recast or rule.compute)
            p.requires_grad_(master.requires_grad)
            reduce = rule.reduce or master.grad_dtype
            if p.dtype is not reduce and p.itemsize <= reduce.itemsize and p.is_floating_point():
                p.grad_dtype = None  # only the reduce dtype may round a gradient
        return self.replicas[rank]

    def backward(self, loss, index):
        """Run `loss(model, rank, index)` and its backward for every rank; return the losses."""
        ranks = range(len(self.replicas))
        losses = [loss(self.replica(rank), rank, index) for rank in ranks]
        for value in losses:
            value.backward()
        for name, p in self.model.named_parameters():
            rule = self.rules[name]
            reduce = rule.reduce or p.grad_dtype
            totals = self._unsynced.setdefault(name, [None for _ in ranks])
            for rank, replica in enumerate(self.replicas):
                totals[rank] = added(
                    totals[rank], rounded(replica.get_parameter(name).grad, reduce)
                )
            if rule.sync:
                self._reduce(name)
        return losses

    def _reduce(self, name):
        p, rule = self.model.get_parameter(name), self.rules[name]
        terms = self._unsynced.pop(name), rule.reduce or p.grad_dtype, p.grad_dtype, rule.factor
        low, high = reduced_range(*terms) if self.every_order else 2 * [reduced(*terms)]
        earlier = self.greatest.pop(name, p.grad)
        high = added(None if p.grad is None else earlier, high)
        p.grad = added(p.grad, low)
        if high is not None and (high > p.grad).any():
            self.greatest[name] = high

    def sync(self):
        """What a step or a clipping does first."""
        for name in list(self._unsynced):
            self._reduce(name)

    def zero_grad(self, set_to_none=True):
        self.greatest.clear()
        self.model.zero_grad(set_to_none)
        self._unsynced.clear()


class Descent(torch.optim.Optimizer):
    """Gradient descent that rounds a shard exactly as it rounds the whole.

    Torch's SGD does not: its vector loop and that loop's scalar tail differ. Stepping the local
    tensors also spares every fresh rank DTensor's planning, which takes longer than most tests.
    """

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                _local(p).sub_(_local(p.grad) / 4)


class Twins:
    """A sharded model and its oracle, driven in step and compared after every operation.

    For example: `Twins(build, rank, world).shard("inner", "", mp_policy=policy).train()`.
    """

    def __init__(self, build, rank, world):
        torch.manual_seed(0)
        self.model = build()
        self.rank = rank
        self.oracle = Oracle(self.model, world)
        self.shards = {}  # by name: what an optimizer holds, even while a unit is gathered
        self._batches = itertools.count()

    def shard(self, *units, **options):
        """Call fully_shard on the submodules with these names, in order. "" is the root."""
        for unit in units:
            fsdpc.fully_shard(self.model.get_submodule(unit), **options)
            self.oracle.add_unit(unit, options.get("mp_policy", fsdpc.MixedPrecisionPolicy()))
        self.shards = dict(self.model.named_parameters())
        return self

    def set_sync(self, sync):
        self.model.set_requires_gradient_sync(sync)
        self.oracle.expect(sync=sync)

    def backward(self, loss=batch_loss):
        """One forward and backward of `loss(model, rank, index)` on the next batch."""
        index = next(self._batches)
        value = loss(self.model, self.rank, index)
        value.backward()
        assert_same(value, self.oracle.backward(loss, index)[self.rank], f"loss of batch {index}")
        self.check_gradients()

    def step(self, set_to_none=True):
        for parameters in self.shards.values(), self.oracle.model.parameters():
            optimizer = Descent(parameters)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        self.check_parameters()

    def train(self, loss=batch_loss, *, steps=3, microbatches=1, set_to_none=True):
        """Several optimizer steps, each of which syncs gradients in its last microbatch only."""
        for _ in range(steps):
            for remaining in reversed(range(microbatches)):
                if microbatches > 1:
                    self.set_sync(remaining == 0)
                self.backward(loss)
            self.step(set_to_none)

    def _follow_the_order_of_sums(self):
        """Where the order is open, move the oracle to what the ranks got, as far as it may go."""
        greatest, self.oracle.greatest = self.oracle.greatest, {}
        if not greatest:
            return
        mine = {name: self.shards[name].grad.to_local().cpu() for name in greatest}
        group = self.shards[next(iter(greatest))].device_mesh.get_group()
        by_rank = [None] * group.size()
        with torch.device("cpu"):
            dist.all_gather_object(by_rank, mine, group)
        for name, high in greatest.items():
            got = torch.cat([shards[name] for shards in by_rank]).to(high.device)
            low = self.oracle.model.get_parameter(name).grad
            low.copy_(got.clamp(low, high))

    def check_gradients(self, tolerance=0.0):
        self._follow_the_order_of_sums()
        for name, p in self.oracle.model.named_parameters():
            assert_shard_of(self.shards[name].grad, p.grad, f"gradient of {name}", tolerance)

    def check_parameters(self, tolerance=0.0):
        for name, p in self.oracle.model.named_parameters():
            assert_shard_of(self.shards[name], p, name, tolerance)


class CloseTwins(Twins):
    """Twins on any mesh and placement, where the order of the sums is not the oracle's.

    Gradients must agree to a few fp32 roundings, and then the oracle takes them over. Losses and
    parameters are still compared bit for bit. `rank` and `world` count the data-parallel ranks.
    """

    def __init__(self, build, rank, world):
        super().__init__(build, rank, world)
        self.oracle.every_order = False

    def check_gradients(self, tolerance=FP32_ROUNDING):
        for name, p in self.oracle.model.named_parameters():
            shard = self.shards[name]
            if shard.grad is None:
                assert p.grad is None, f"{name} has no gradient"
                continue
            assert shard.grad.placements == shard.placements, name
            got = whole_of(shard.grad)
            assert_same(got, p.grad, f"gradient of {name}", tolerance)
            p.grad = got

    def check_parameters(self, tolerance=0.0):
        for name, p in self.oracle.model.named_parameters():
            assert_same(whole_of(self.shards[name]), p.detach(), name, tolerance)


@torch.no_grad()
def whole_of(shard):
    """Collective. Joins a DTensor's pieces, which must have torch.chunk's sizes; replicas agree."""
    assert type(shard) is DTensor
    local = shard.to_local()
    whole = torch.empty(local.shape, dtype=local.dtype, device="cpu")
    whole.copy_(local)  # which may be of a subclass
    for i, placement in reversed(list(enumerate(shard.placements))):
        group = shard.device_mesh.get_group(i)
        pieces = [None] * group.size()
        with torch.device("cpu"):
            dist.all_gather_object(pieces, whole.clone(), group)
        if placement.is_replicate():
            for piece in pieces:
                assert_same(piece, whole, "a replica")
        else:
            assert type(placement) is Shard
            whole = torch.cat(pieces, placement.dim)
            rows = range(whole.shape[placement.dim])
            sizes = [len(shard_of(rows, rank, len(pieces))) for rank in range(len(pieces))]
            assert [piece.shape[placement.dim] for piece in pieces] == sizes
    assert whole.shape == shard.shape
    return whole.to(torch.get_default_device(), copy=True)


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _cast(tree, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree)
