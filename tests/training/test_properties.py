"""Drawn shapes, dtypes, settings and world sizes, bit for bit against the oracle."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import BF16, FP16, FP32, FP64, Twins, assert_same
from ranks import run_ranks
from torch import nn
from toys import Dictated, dictate, dtype_id

from fsdpc import MixedPrecisionPolicy

DTYPES = [FP32, BF16, FP16, FP64]

dtypes = st.sampled_from(DTYPES)
optional_dtypes = st.sampled_from([None, *DTYPES])
worlds = st.sampled_from([2, 3, 4, 1])
factors = st.none() | st.sampled_from([1, 3, 0.1]) | st.floats(2**-4, 2**10)
small_shapes = st.builds(
    lambda rows, rest: (rows, *rest), st.integers(1, 13), st.lists(st.integers(1, 19), max_size=2)
)
# From 1 to 12 MB each, which takes the transport several rounds: many short rows, few long ones,
# and neither.
large_shapes = st.one_of(
    st.tuples(st.integers(600_000, 1_500_000)),
    st.tuples(st.integers(1, 3), st.integers(500_000, 600_000)),
    st.tuples(st.integers(700, 1200), st.integers(800, 1200)),
)
small, large = st.tuples(small_shapes, dtypes), st.tuples(large_shapes, dtypes)


@dataclasses.dataclass
class Case:
    """One unit with dictated gradients."""

    world: int
    parameters: list  # of (shape, master dtype)
    compute: torch.dtype | None = None
    reduce: torch.dtype | None = None
    factor: float | None = None
    syncs: tuple = (True,)  # one backward for each
    arrivals: tuple = (FP32,)  # the dtypes that gradients may have; None for no gradient
    seed: int = 0

    def build(self):
        return Dictated(*(torch.randn(shape, dtype=FP64).to(m) for shape, m in self.parameters))

    def gradients(self, rank, index):
        generator = torch.Generator(torch.get_default_device())
        generator.manual_seed(1000 * self.seed + 10 * index + rank)

        def draw(shape):
            dtype = self.arrivals[torch.randint(len(self.arrivals), (), generator=generator)]
            # Each row has its own scale, from fp16's subnormals to near its largest values.
            exponents = torch.randint(
                -20, 14, (shape[0], *[1] * len(shape[1:])), generator=generator
            )
            values = torch.randn(shape, generator=generator) * 2.0**exponents
            return dtype and (values.double() * (1 + 2**-30)).to(dtype)  # fills fp64's bits too

        return [draw(shape) for shape, _ in self.parameters]

    def check(self, rank, world):
        twins = Twins(self.build, rank, world)
        twins.shard("", mp_policy=MixedPrecisionPolicy(self.compute, self.reduce))
        if self.factor:
            twins.model.set_gradient_divide_factor(self.factor)
            twins.oracle.expect(factor=self.factor)
        for sync in self.syncs:
            twins.set_sync(sync)
            twins.backward(dictate(self.gradients))
        twins.step()
        twins.model.unshard()
        wholes = twins.oracle.replica(rank).parameters()
        assert_same(list(twins.model.parameters()), list(wholes), "gathered parameters")


def cases(parameters, max_backwards):
    return st.builds(
        Case,
        world=worlds,
        parameters=parameters,
        compute=optional_dtypes,
        reduce=optional_dtypes,
        factor=factors,
        syncs=st.lists(st.booleans(), max_size=max_backwards - 1).map(lambda syncs: (*syncs, True)),
        arrivals=st.lists(st.sampled_from([*DTYPES, None]), min_size=1, max_size=4).filter(any),
        seed=st.integers(0, 1000),
    )


# A few dozen draws would miss some reduce dtype altogether.
@pytest.mark.parametrize("reduce", [None, *DTYPES], ids=dtype_id)
@settings(max_examples=12)
@given(case=cases(st.lists(small, min_size=1, max_size=5), max_backwards=4))
def test_gradients_follow_the_formula(reduce, case):
    run_ranks(dataclasses.replace(case, reduce=reduce).check, case.world)


@settings(max_examples=5)
@given(cases(st.tuples(small, large, small).flatmap(st.permutations), max_backwards=2))
@example(Case(2, [((1025, 1023), FP32), ((7,), FP32)], BF16, FP32, arrivals=(BF16,)))
@example(Case(3, [((2, 700_001), FP32), ((700_001,), BF16)], BF16, FP32, arrivals=(BF16, FP32)))
@example(Case(4, [((1001, 999), FP64)], FP32, FP16, 3, syncs=(False, True), arrivals=(FP32, None)))
def test_parameters_larger_than_the_window_follow_the_formula(case):
    run_ranks(case.check, case.world)


@dataclasses.dataclass
class Layer:
    """One Linear of a network, which is a unit of its own if it has a policy."""

    width: int
    master: torch.dtype
    frozen: bool
    policy: MixedPrecisionPolicy | None
    reshard: bool | None


def policies(output_dtypes):
    return st.builds(MixedPrecisionPolicy, dtypes, optional_dtypes, output_dtypes)


@st.composite
def networks(draw):
    """The root's policy and the layers. Units hand back the dtype that the root computes in."""
    root = draw(policies(optional_dtypes))
    layer = st.builds(
        Layer,
        width=st.integers(1, 17),
        master=dtypes,
        frozen=st.booleans(),
        policy=st.none() | policies(st.just(root.param_dtype)),
        reshard=st.none() | st.booleans(),
    )
    layers = st.lists(layer, min_size=1, max_size=4)
    return root, draw(layers.filter(lambda layers: not all(each.frozen for each in layers)))


@settings(max_examples=25)
@given(networks(), worlds, st.integers(1, 3), st.booleans())
def test_any_network_trains_like_the_oracle(network, world, microbatches, set_to_none):
    root, layers = network

    def build():
        sizes = itertools.pairwise([8, *(layer.width for layer in layers)])
        model = nn.Sequential(*(nn.Sequential(nn.Linear(*size), nn.Tanh()) for size in sizes))
        for module, layer in zip(model, layers, strict=True):
            module.to(layer.master).requires_grad_(not layer.frozen)
        return model

    def check(rank, world):
        twins = Twins(build, rank, world)
        for i, layer in enumerate(layers):
            if layer.policy:
                twins.shard(str(i), mp_policy=layer.policy, reshard_after_forward=layer.reshard)
        twins.shard("", mp_policy=root)
        twins.train(steps=2, microbatches=microbatches, set_to_none=set_to_none)

    run_ranks(check, world)
