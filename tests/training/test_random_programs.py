"""Seeded random sequences of the public API, compared with an unsharded model after every call.

Every rank draws the same program. A failure prints its seed and the calls so far.
"""

import contextlib
import copy
import functools
import random

import backends
import pytest
import torch
from oracle import FP32, FP64, Descent, Twins, assert_same, assert_shard_of, batch, score
from parts import Boom, Box, boom
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdpc import MixedPrecisionPolicy

BLOCKS = 3


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b, self.extra = nn.Linear(8, width), nn.Linear(width, 8), nn.Linear(8, 8)

    def forward(self, x, extra, style):
        y = self.b(hidden := self.a(x).tanh()) + x
        y = self.extra(y) if extra else y
        return Box(y) if style == "boxed" else (y, hidden) if style == "pair" else y


class Net(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 5)
        self.blocks = nn.ModuleList(Block(width) for width in (8, 1, 7))
        if tied:
            self.blocks[2].extra.weight = self.blocks[0].a.weight
        self.double()

    def forward(self, x, route, rank):
        x = self.stem(x)
        for index, users, style in route:
            call = functools.partial(self.blocks[index], extra=rank in users, style=style)
            x = checkpoint(call, x, use_reentrant=False) if style == "checkpoint" else call(x)
            x = x.value if style == "boxed" else x[0] + x[1].mean() if style == "pair" else x
        return self.head(x)


class Program:
    """Each method named `do_*` makes one call on both models."""

    def __init__(self, seed, rank, world):
        self.random = rng = random.Random(seed)
        self.rank, self.world, self.log = rank, world, []
        tied = rng.random() < 0.3
        self.twins = twins = Twins(lambda: Net(tied), rank, world)
        self.units = [f"blocks.{i}" for i in range(BLOCKS) if rng.random() < 0.8] + [""]
        compute = rng.choice([None, FP32])
        # The order of sums is open when a unit runs twice. A stale weight costs about 1e-2.
        self.tolerance = 1e-4 if compute else 1e-10
        for unit in self.units:
            reshard = rng.choice([None, None, True, False])
            policy = MixedPrecisionPolicy(compute, FP64)
            twins.shard(unit, mp_policy=policy, reshard_after_forward=reshard)
        if tied:
            twins.oracle.rules["blocks.0.a.weight"].unit = ""
        self.usual_route = [(i, (), "plain") for i in range(BLOCKS)]
        self.open = []  # forwards that await their backward

    def run(self, length):
        names = [name for name in vars(Program) if name.startswith("do_")]
        names += ["do_forward", "do_backward", "do_step"] * 3 + ["do_train"] * 5
        for name in self.random.choices(names, k=length):
            self.log.append(name)
            getattr(self, name)()
            self.twins.check_gradients(self.tolerance)
        self.twins.set_sync(True)
        self.do_train()
        self.twins.check_gradients(self.tolerance)
        self.twins.check_parameters(self.tolerance)

    def pick(self, options):
        choice = self.random.choice(options)
        self.log[-1] += f" {choice!r}"
        return choice

    def unit(self):
        name = self.pick(self.units)
        return name, self.twins.model.get_submodule(name)

    def both(self):
        return self.twins.model, self.twins.oracle.model

    def new_loss(self):
        rng, route = self.random, self.usual_route
        if rng.random() < 0.5:
            styles = ["plain", "plain", "pair", "boxed", "checkpoint"]
            route = [
                (rng.randrange(BLOCKS), rng.choice([(), (0,), (1, 2)]), rng.choice(styles))
                for _ in range(rng.randrange(5))
            ]
        number, kind = rng.randrange(1000), self.pick(["plain"] * 4 + ["input", "penalty"])
        self.log[-1] += f" {route}"

        def loss(model, rank, _):
            x = batch(rank, number, dtype=FP64).requires_grad_(kind != "plain")
            value = score(model(x, route, rank))
            if kind == "penalty" and torch.is_grad_enabled():
                value = value + torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
            return value

        loss.has_backward = kind == "penalty"
        return loss

    def check_loss(self, value, loss):
        want = loss(self.twins.oracle.replica(self.rank), self.rank, 0)
        assert_same(value.detach(), want.detach(), "loss", self.tolerance)

    def weights_changed(self):
        self.open.clear()

    # ---- Forward and backward

    def do_forward(self):
        loss = self.new_loss()
        self.check_loss(value := loss(self.twins.model, self.rank, 0), loss)
        if loss.has_backward:  # which, like any other, delivers unsynced gradients
            self.twins.oracle.backward(lambda *_: torch.zeros((), requires_grad=True), 0)
        self.open.append((value, loss))

    def do_backward(self, index=None):
        if self.open:
            value, loss = self.open.pop(index or self.pick(range(len(self.open))))
            value.backward()
            self.twins.oracle.backward(loss, 0)

    def do_train(self):
        self.do_forward()
        self.do_backward(-1)

    def do_evaluate(self):
        with self.pick([torch.no_grad, torch.inference_mode])():
            loss = self.new_loss()
            value = loss(self.twins.model, self.rank, 0)
        with torch.no_grad():
            self.check_loss(value, loss)

    def do_fail(self):
        # After Ctrl-C a prefetch stays open until the next call, which the doubles report.
        phase = self.pick(["forward", "forward" if backends.gpu else "ctrl-c", "backward"])
        layer = self.pick(range(BLOCKS))

        def hook(module, args, output):
            if phase == "backward" and output.requires_grad:
                output.register_hook(boom)
            else:
                raise KeyboardInterrupt if phase == "ctrl-c" else Boom

        model = self.twins.model
        with (
            model.blocks[layer].a.register_forward_hook(hook),
            pytest.raises((Boom, KeyboardInterrupt)),
        ):
            score(model(batch(self.rank, 0, dtype=FP64), self.usual_route, self.rank)).backward()
        self.open.clear()
        self.do_zero_grad(set_to_none=True)

    def do_reset(self):
        self.twins.model.reset_iter_state()
        self.twins.oracle._unsynced.clear()
        self.open.clear()

    # ---- Changing the weights

    def do_step(self):
        self.twins.oracle.sync()
        for parameters in self.twins.shards.values(), self.twins.oracle.model.parameters():
            Descent(parameters).step()
        self.weights_changed()
        if self.pick([True, True, False]):
            self.do_zero_grad()

    def do_zero_grad(self, set_to_none=None):
        set_to_none = set_to_none or self.pick([True, False])
        for model in self.twins.model, self.twins.oracle:
            model.zero_grad(set_to_none)

    def do_write(self):
        for param in (*self.twins.shards.values(), *self.twins.oracle.model.parameters()):
            param.data.mul_(0.875)
        self.weights_changed()

    def do_load(self):
        assign, plain = self.pick([True, False]), self.twins.oracle.model
        backup, before = self.twins.model.state_dict(), copy.deepcopy(plain.state_dict())
        plain.load_state_dict({name: value * 1.125 for name, value in before.items()})
        self.twins.model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=assign)
        self.weights_changed()
        if assign:
            plain.zero_grad()
            self.twins.shards = dict(self.twins.model.named_parameters())
            self.do_evaluate()
            for name, value in before.items():
                assert_shard_of(backup[name], value, f"backup of {name}", self.tolerance)

    def do_cast(self):
        self.do_reset()  # unsynced gradients would refuse it
        for model in self.both():
            model.half().double()
        self.weights_changed()

    def do_freeze(self):
        part, trainable = self.pick(["stem", "blocks.0", "blocks.1.a", "blocks"]), self.flag()
        for model in self.both():
            model.get_submodule(part).requires_grad_(trainable)
        self.open.clear()

    def do_copy(self):
        self.do_reset()
        self.twins.model = copy.deepcopy(self.twins.model)
        self.twins.shards = dict(self.twins.model.named_parameters())
        self.twins.oracle.model.zero_grad()

    def do_state_dict(self):
        state = self.twins.model.state_dict()
        for name, value in self.twins.oracle.model.state_dict().items():
            assert_shard_of(state[name], value, name, self.tolerance)

    # ---- Settings

    def flag(self):
        return self.pick([True, False])

    def do_unshard(self):
        handle = self.unit()[1].unshard(async_op=self.flag())
        if handle and self.flag():
            handle.wait()

    def do_reshard(self):
        self.unit()[1].reshard()

    def do_set_sync(self):
        if self.flag():
            return self.twins.set_sync(self.flag())
        (name, module), sync = self.unit(), self.flag()
        module.set_requires_gradient_sync(sync, recurse=False)
        return self.twins.oracle.expect(name, sync=sync)

    def do_set_factor(self):
        (name, module), factor = self.unit(), self.pick([None, 1.5, 7])
        module.set_gradient_divide_factor(factor)
        self.twins.oracle.expect(name, factor=factor)

    def do_set_reshard(self):
        module, when = self.unit()[1], self.pick(["forward", "backward"])
        getattr(module, f"set_reshard_after_{when}")(self.flag(), recurse=False)

    def do_set_prefetch(self):
        module, when = self.unit()[1], self.pick(["forward", "backward"])
        targets = [self.unit()[1] for _ in range(self.pick(range(3)))]
        getattr(module, f"set_modules_to_{when}_prefetch")(targets)

    def do_set_buffers(self):
        self.twins.model.set_reduce_scatter_max_input_buffers(self.pick([1, 2, 5]))
        self.twins.model.set_is_last_backward(self.flag())


@contextlib.contextmanager
def explained(seed, program):
    try:
        yield
    except BaseException:
        if program.rank == 0:
            print(f"seed {seed}, units {program.units}:", *program.log, sep="\n  ", flush=True)
        raise


def run(seeds, rank, world):
    for seed in seeds:
        program = Program(seed, rank, world)
        with explained(seed, program):
            program.run(length=40)


@on_ranks(2)
def test_random_programs_match_the_oracle(rank, world):
    run(range(4), rank, world)


@pytest.mark.slow
@on_ranks(1, 2, 3, timeout=600)
def test_many_random_programs_match_the_oracle(rank, world):
    run(range(100 * world, 100 * world + 40), rank, world)
