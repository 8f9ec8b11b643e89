"""A small model whose forward each test writes for itself."""

import operator

from oracle import Twins
from torch import nn
from torch.distributed.tensor import DTensor


class Part(nn.Module):
    """Two layers, and a forward of the test's choice."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def chain(part, x):
    return part.b(part.a(x).tanh())


def around(part, x):
    return part.b(part.inner(part.a(x)))


def nested(rank, world, inner=chain, outer=around, **options):
    def build():
        model = Part(outer)
        model.inner = Part(inner)
        return model

    return Twins(build, rank, world).shard("inner", "", **options)


def lists_shards(model):
    return all(isinstance(p, DTensor) for p in model.parameters())


def shows_shards(model):
    """Also to one who reads the attributes."""
    names = dict(model.named_parameters())
    return all(isinstance(operator.attrgetter(name)(model), DTensor) for name in names)


class Box:
    def __init__(self, value):
        self.value = value


class Boom(Exception):
    pass


def boom(*_):
    raise Boom
