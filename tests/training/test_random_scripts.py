"""Seeded random training scripts on random models, compared with an unsharded model.

The scripts treat the model as a plain one, and never call `reshard()` to put things right. Every
rank draws the same script. A failure prints its seed and the calls so far.
"""

import contextlib
import random

import backends
import pytest
import torch
import torch.nn.functional as F
from oracle import BF16, FP32, FP64, Twins, assert_same, batch, score
from parts import Boom, boom
from ranks import on_ranks
from torch import nn

from fsdpc import MixedPrecisionPolicy, fully_shard, gathered


class Node(nn.Module):
    """Two layers, with a few calls of its children between them."""

    def __init__(self, rng, depth):
        super().__init__()
        width, count = rng.choice([8, 8, 7, 1]), rng.randint(depth == 2, depth)
        self.a, self.b = nn.Linear(8, width), nn.Linear(width, 8)
        self.inner = nn.ModuleList(Node(rng, depth - 1) for _ in range(count))
        self.route = rng.choices(range(count), k=rng.randint(1, 3)) if count else []

    def forward(self, x):
        x = self.b(self.a(x).tanh())
        for index in self.route:
            x = x + self.inner[index](x)
        return x


def build(rng):
    model = Node(rng, depth=2).double()
    square = [layer for layer in model.modules() if getattr(layer, "in_features", 0) == 8]
    square = [layer for layer in square if layer.out_features == 8]
    if len(square) > 1 and rng.random() < 0.4:
        first, second = rng.sample(square, 2)
        second.weight = first.weight
    return model


# Each gets a parameter, and new values that are exact in every dtype.
WRITES = {
    "copy_": lambda p, new: p.copy_(new),
    "mul_": lambda p, new: p.mul_(0.875),
    "data.add_": lambda p, new: p.data.add_(new, alpha=0.5),
    "detach.lerp_": lambda p, new: p.detach().lerp_(new, 0.5),
    "data =": lambda p, new: setattr(p, "data", new.clone()),
    "row =": lambda p, new: p.__setitem__(-1, new[-1]),
    "data slice": lambda p, new: p.data[::2].mul_(-0.5),
    "flat slice": lambda p, new: p.view(-1)[1:5].fill_(0.25),
    "masked_fill_": lambda p, new: p.masked_fill_(new > 0.25, 0),
    "foreach": lambda p, new: torch._foreach_mul_([p], -1.125),
    "constant_": lambda p, new: nn.init.constant_(p, 0.125),
    "normal_": lambda p, new: nn.init.normal_(p, std=0.3),
    "local": lambda p, new: (p.to_local() if hasattr(p, "to_local") else p).mul_(0.75),
}


def by_attribute(model, name):
    path, _, key = name.rpartition(".")
    return getattr(model.get_submodule(path), key)


def by_parameters(model, name):
    return dict(model.named_parameters(remove_duplicate=False))[name]


class Script:
    """Each method named `do_*` does one thing to both models."""

    def __init__(self, seed, rank, world):
        self.random = rng = random.Random(seed)
        self.rank, self.log = rank, []
        self.twins = Twins(lambda: build(rng), rank, world)
        self.model, self.oracle = self.twins.model, self.twins.oracle
        self.both = self.model, self.oracle.model
        self.names = [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        self.compute = rng.choice([FP64, FP32, BF16])
        # The order of sums is open where a weight is read twice. A stale one costs about 1e-2.
        self.tolerance = 1e-4 if self.compute is FP32 else 1e-10
        policy = MixedPrecisionPolicy(None if self.compute is FP64 else self.compute, FP64)
        for name, module in reversed(list(self.model.named_modules())):
            if not name or rng.random() < {Node: 0.8, nn.Linear: 0.2}.get(type(module), 0):
                reshard = rng.choice([None, True, False])
                fully_shard(module, mp_policy=policy, reshard_after_forward=reshard)
                if rng.random() < 0.2:
                    module.set_reshard_after_backward(False, recurse=False)
                self.log.append(f"fully_shard {name!r} {reshard} {self.compute}")
        self.twins.shards = dict(self.model.named_parameters())
        self.oracle.add_unit("", policy)
        self.oracle.every_order = False
        options = {"lr": 0.125, "momentum": 0.5, "foreach": rng.random() < 0.5}
        self.optimizers = [torch.optim.SGD(model.parameters(), **options) for model in self.both]
        self.open = []  # forwards that await their backward
        self.hooks = []

    def run(self, length):
        names = [name for name in vars(Script) if name.startswith("do_")]
        names += ["do_forward", "do_backward", "do_step", "do_write", "do_train"] * 2
        for name in [*self.random.choices(names, k=length), "do_train", "do_step"]:
            self.log.append(name)
            getattr(self, name)()
            if not self.oracle._unsynced:  # until then, the shards may have some or none of them
                self.twins.check_gradients(self.tolerance)
        self.twins.check_parameters(self.tolerance)

    def pick(self, *options):
        choice = self.random.choice(options)
        self.log[-1] += f" {getattr(choice, '__name__', choice)}"
        return choice

    def new_loss(self):
        number = self.random.randrange(1000)
        kind = self.pick("forward", "forward", "read before", "read after")
        name, factor = self.pick(*self.names), self.pick(None, None, 0.5)

        def loss(model, rank, _=None):
            x = batch(rank, number, dtype=self.compute)
            if kind == "forward":
                return score(model(x))
            weight = by_attribute(model, name) if kind == "read before" else None
            value = score(model(x))
            weight = by_attribute(model, name) if weight is None else weight
            weight = weight * factor if factor else weight
            read = score(F.linear(x[:, : weight.shape[-1]], weight))
            # The oracle would round the sum of a weight's two gradients to bf16.
            return read + (value.detach() + 0 * value if self.compute is BF16 else value)

        return loss

    def check_loss(self, value, loss):
        want = loss(self.oracle.replica(self.rank), self.rank)
        assert_same(value.detach(), want.detach(), "loss", self.tolerance)

    def settle(self):
        """Clipping and stepping see the gradients of backwards without sync too."""
        sync = next(iter(self.oracle.rules.values())).sync
        self.oracle.expect(sync=True)
        self.oracle.backward(lambda *_: torch.zeros((), requires_grad=True), 0)
        self.oracle.expect(sync=sync)

    # ---- Forward and backward

    def do_forward(self):
        loss = self.new_loss()
        self.check_loss(value := loss(self.model, self.rank), loss)
        if value.requires_grad:
            self.open.append((value, loss))

    def do_backward(self, index=None):
        if self.open:
            value, loss = self.open.pop(index or self.pick(*range(len(self.open))))
            self.twins.set_sync(self.pick(True, True, False))
            value.backward()
            self.oracle.backward(loss, 0)

    def do_train(self):
        self.do_forward()
        self.do_backward(-1)

    def do_evaluate(self):
        with self.pick(torch.no_grad, torch.inference_mode)():
            value = (loss := self.new_loss())(self.model, self.rank)
        self.check_loss(value, loss)

    def do_fail(self):
        layer = self.model.get_submodule(self.pick(*self.names).rpartition(".")[0])
        in_backward = self.pick(True, False)

        def hook(module, args, output):
            output.register_hook(boom) if in_backward else boom()

        x = batch(self.rank, 0, dtype=self.compute).requires_grad_()
        with layer.register_forward_hook(hook), contextlib.suppress(Boom):
            score(self.model(x)).backward()
        self.open.clear()
        self.do_zero_grad(set_to_none=True)

    # ---- Gradients

    def do_zero_grad(self, set_to_none=None):
        set_to_none = set_to_none or self.pick(True, False) or bool(self.oracle._unsynced)
        for owner in self.both if self.pick("model", "optimizer") == "model" else self.optimizers:
            owner.zero_grad(set_to_none)
        self.oracle._unsynced.clear()

    def do_clip(self):
        self.settle()
        norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.25) for model in self.both]
        assert float(norms[0]) == pytest.approx(float(norms[1]), rel=self.tolerance)

    def do_step(self):
        self.do_clip() if self.pick(True, False) else self.settle()
        for optimizer in self.optimizers:
            optimizer.step()
        self.open.clear()
        if self.pick(True, True, False):
            self.do_zero_grad()

    def do_hook(self):
        if self.hooks and self.pick(True, False):
            for handle in self.hooks.pop():
                handle.remove()
            return
        reach, name = self.pick(by_attribute, by_parameters), self.pick(*self.names)
        if reach(self.model, name).requires_grad:
            replicas = map(self.oracle.replica, range(len(self.oracle.replicas)))
            params = [reach(model, name) for model in (self.model, *replicas)]
            self.hooks.append([p.register_hook(lambda g: -g.flip(0)) for p in params])

    def do_freeze(self):
        reach, name = self.pick(by_attribute, by_parameters), self.pick(*self.names)
        for model in self.both:
            reach(model, name).requires_grad ^= True
        self.open.clear()

    # ---- Writing

    def write(self, kind, name, reach):
        number = self.random.randrange(1000)
        for model in self.both:
            param = reach(model, name)
            new = (batch(0, number, param.shape, BF16) / 4).double()
            torch.manual_seed(number)
            with torch.no_grad():
                WRITES[kind](param, new)

    def pick_write(self):
        # On a card each rank draws its own rows, which no plain model repeats.
        kinds = [kind for kind in WRITES if kind != "normal_" or backends.current.device != "cuda"]
        return self.pick(*kinds), self.pick(*self.names)

    def do_write(self):
        self.write(*self.pick_write(), self.pick(by_attribute, by_parameters))
        self.open.clear()

    def do_write_gathered(self):
        with gathered(self.model):
            self.write(*self.pick_write(), self.pick(by_attribute, by_parameters))
        self.open.clear()

    def do_load(self):
        state = {name: value * -0.875 for name, value in self.oracle.model.state_dict().items()}
        with gathered(self.model) if self.pick(True, False) else contextlib.nullcontext():
            for model in self.both:
                model.load_state_dict(state)
        self.open.clear()

    def do_swap(self):
        """Evaluates other weights and puts the old ones back, so open forwards stay valid."""
        pairs = [(p, p.data.clone()) for model in self.both for p in model.parameters()]
        for param, old in pairs:
            param.data.copy_(old * 0.5)
        self.do_evaluate()
        for param, old in pairs:
            param.data.copy_(old)


def run(seeds, rank, world):
    for seed in seeds:
        script = Script(seed, rank, world)
        try:
            script.run(length=30)
        except BaseException:
            print(f"rank {rank}, seed {seed}:", *script.log, sep="\n  ", flush=True)
            raise


@on_ranks(2)
def test_random_scripts_match_the_oracle(rank, world):
    run(range(16), rank, world)


@pytest.mark.slow
@on_ranks(1, 2, 3, timeout=600)
def test_many_random_scripts_match_the_oracle(rank, world):
    run(range(100 * world, 100 * world + 40), rank, world)
