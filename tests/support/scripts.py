"""Run a user's script on a sharded model and on a plain one, and compare all that it has seen.

`Twins` replays a loss. This is for scripts that do more than compute one: they get a `Job`, whose
plain kind shards nothing, and averages the ranks' gradients by hand after each backward.

    @scripted(write={"halve": lambda p: p.data.mul_(0.5), ...})
    def test_something(job, write):
        model = job.stack()
        write(model.head.weight)
        job.train(model)
"""

import collections
import dataclasses
import functools
import inspect
import itertools
import traceback

import pytest
import torch
import torch.distributed as dist
from meshes import mesh_of
from oracle import BF16, FP32_ROUNDING, Descent, assert_same, batch, score, shard_of
from ranks import run_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only
from toys import Stack

import fsdpc

TOLERANCE = 10 * FP32_ROUNDING  # roundings add up over a few steps


class Assembly(nn.Module):
    """Any parts, and a forward of the test's choice."""

    def __init__(self, function, /, **parts):
        super().__init__()
        self.function = function
        for item in parts.items():
            setattr(self, *item)

    def forward(self, *args):
        return self.function(self, *args)


@dataclasses.dataclass(frozen=True)
class Setup:
    name: str
    reshard: bool | int | None = None  # with False, not after backward either
    compute: torch.dtype | None = None
    by_columns: bool = False
    replicas: int | None = None


USUAL, KEPT = Setup("default"), Setup("kept", reshard=False)
SETUPS = {  # by the number of ranks
    1: [USUAL, KEPT],
    2: [USUAL, KEPT, Setup("bf16", compute=BF16), Setup("columns", True, by_columns=True)],
    3: [USUAL, KEPT, Setup("only replicas", replicas=3)],
    4: [Setup("hybrid", replicas=2), Setup("hybrid, kept", False, replicas=2), Setup("pairs", 2)],
}


def from_each_rank(value):
    values = [None] * dist.get_world_size()
    with torch.device("cpu"):
        dist.all_gather_object(values, tree_map_only(torch.Tensor, torch.Tensor.cpu, value))
    return values


def whole(tensor):
    """As libraries read what may be a shard. It stays in the graph."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def pattern(*shape):
    """Values that are the same on every rank, and exact in bf16."""
    return (batch(0, 99, shape) * 16).round() / 64


@functools.cache
def _hybrid_mesh(replicas):
    return mesh_of(replicas=replicas, shards=dist.get_world_size() // replicas)


class Job:
    """A script's way to shard, to get data, and to show what it has computed."""

    is_sharded = True

    def __init__(self, setup):
        self.setup, self.rank, self.world = setup, dist.get_rank(), dist.get_world_size()
        self.dtype = setup.compute or torch.float32
        self.seen, self.models, self.syncs = [], [], True
        self._batches = itertools.count()
        torch.manual_seed(0)

    def shard(self, model, *units):
        """A unit is a submodule's name, or a list of them."""
        self.models += [model] * (model not in self.models)
        for unit in units:
            self._shard([model.get_submodule(n) for n in ([unit] if type(unit) is str else unit)])
        return model

    def _shard(self, modules):
        setup = self.setup
        fsdpc.fully_shard(
            modules if modules[1:] else modules[0],
            mesh=setup.replicas and _hybrid_mesh(setup.replicas),
            reshard_after_forward=setup.reshard,
            mp_policy=fsdpc.MixedPrecisionPolicy(param_dtype=setup.compute),
            shard_placement_fn=(lambda p: Shard(max(p.ndim - 1, 0))) if setup.by_columns else None,
        )
        if setup.reshard is False:
            modules[0].set_reshard_after_backward(False)

    def stack(self):
        return self.shard(Stack(), *Stack.UNITS)

    def only_sharded(self, module, method, *args):
        """Call one of FSDPModule's methods."""
        if self.is_sharded:
            getattr(module, method)(*args)

    def set_sync(self, model, sync):
        self.syncs = sync
        self.only_sharded(model, "set_requires_gradient_sync", sync)

    def batch(self, rows=4):
        return batch(self.rank, next(self._batches), (rows, 8))

    def tokens(self, count, rank=None):
        values = batch(self.rank if rank is None else rank, next(self._batches), (4, count))
        return values.argmax(1)

    def loss(self, model):
        return score(model(self.batch()))

    def parameters(self):
        return nn.ModuleList(self.models).named_parameters()

    def see(self, value, what="a value"):
        """Shards are read behind fsdpc's back, since looking could cure a stale copy."""
        cuts = []
        if isinstance(value, DTensor):
            if any(placement.is_partial() for placement in value.placements):
                return self.see(value.detach().full_tensor(), what)
            mesh = value.device_mesh
            cuts = zip(value.placements, mesh.get_coordinate(), mesh.shape, strict=True)
            cuts = [(placement.dim, *place) for placement, *place in cuts if placement.is_shard()]
            value = value._local_tensor
        if isinstance(value, torch.Tensor):
            value = value.detach().to("cpu", copy=True)
        return self.seen.append((what, value, cuts))

    def see_gradients(self):
        for name, p in self.parameters():
            self.see(p.grad, f"gradient of {name}")

    def see_parameters(self):
        for name, p in self.parameters():
            self.see(p, name)

    def evaluate(self, model):
        with torch.no_grad():
            self.see(model(self.batch()), "an evaluation")

    def average(self):
        """Where fsdpc is to average gradients by itself."""

    def backward(self, loss, **options):
        self.see(loss, "a loss")
        loss.backward(**options)
        if self.syncs:
            self.average()
            self.see_gradients()

    def step(self, optimizer=None):
        optimizer = optimizer or Descent(p for _, p in self.parameters())
        optimizer.step()
        optimizer.zero_grad()
        self.see_parameters()

    def train(self, model, loss=None, steps=2):
        for _ in range(steps):
            self.backward((loss or self.loss)(model))
            self.step()


class PlainJob(Job):
    is_sharded = False

    def _shard(self, modules):
        """Under a policy, each layer's forward finds casts of its parameters."""

        def cast(tensor):
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        def enter(layer, _):
            vars(layer).update((key, cast(p)) for key, p in layer.named_parameters(recurse=False))

        def leave(layer, *_):
            for key, _ in layer.named_parameters(recurse=False):
                vars(layer).pop(key, None)

        for module in modules if self.setup.compute else ():
            module.register_forward_pre_hook(lambda _, x: tree_map_only(torch.Tensor, cast, x))
            for layer in module.modules():
                layer.register_forward_pre_hook(enter)
                layer.register_forward_hook(leave)

    def average(self):
        params = [p for _, p in self.parameters()]
        gradients = from_each_rank([p.grad if p.grad is None else p.grad.detach() for p in params])
        for p, *terms in zip(params, *gradients, strict=True):
            if terms := [term for term in terms if term is not None]:
                p.grad = (sum(terms) / self.world).to(p.device)


def assert_saw_the_same(job, plain):
    assert [seen[0] for seen in job.seen] == [seen[0] for seen in plain.seen]
    for i, ((what, got, cuts), (_, want, _)) in enumerate(zip(job.seen, plain.seen, strict=True)):
        if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
            assert type(got) is type(want) and got == want, f"{what} (#{i}): {got}, want {want}"
            continue
        largest = want.abs().max()
        for dim, rank, world in cuts:
            want = shard_of(want.movedim(dim, 0), rank, world).movedim(0, dim)
        scale = largest / want.abs().max() if want.any() else 1
        assert_same(got, want, f"{what} (#{i})", TOLERANCE * float(scale))


def _choices(columns, shift):
    """Just enough combinations that each entry of each column occurs. `shift` gives others."""
    for row in range(max(map(len, columns))):
        yield [column[(row + shift * i) % len(column)] for i, column in enumerate(columns)]


def _run(rank, world, script, tables, setups):
    failures = {}
    for *names, setup in _choices([*map(list, tables.values()), setups], world - 2):
        variant = {key: tables[key][name] for key, name in zip(tables, names, strict=True)}
        try:
            script(plain := PlainJob(setup), **variant)
            script(job := Job(setup), **variant)
            assert_saw_the_same(job, plain)
        except Exception as error:
            traceback.print_exc()
            failures[(setup.name, *names)] = " ".join(str(error).split())[:300]
    return failures


def scripted(mixed=True, **tables):
    """Run a test `(job, ...)` with every choice from the `tables`, which are dicts of variants.

    One set of ranks runs them all, and names each that fails. Each number of ranks has every
    variant and every setup, but not every combination. Without `mixed`, no setup has a policy.
    """

    def decorate(script):
        @functools.wraps(script)
        def launch(world):
            setups = [setup for setup in SETUPS[world] if mixed or not setup.compute]
            found = run_ranks(_run, world, script, tables, setups, timeout=300, pg_timeout=30)
            if failures := collections.ChainMap(*found):
                pytest.fail("\n".join(f"{key}: {text}" for key, text in failures.items()), False)

        launch.__signature__ = inspect.signature(lambda world: None)
        worlds = [pytest.param(n, marks=[pytest.mark.slow] * (n != 2)) for n in SETUPS]
        return pytest.mark.parametrize("world", worlds)(launch)

    return decorate
