"""Small models that several training tests share."""

import operator

import torch
from oracle import BF16, FP32, assert_shard_of
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpc import MixedPrecisionPolicy

MIXED = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=FP32)


def dtype_id(value):
    """A test id that names a dtype, where pytest would only number it."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def mlp(inputs=8, hidden=11, outputs=8):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


class Stack(nn.Module):
    """Two blocks and a head. Most row counts do not divide by 2, 3 or 4."""

    UNITS = ("first", "second", "")

    def __init__(self):
        super().__init__()
        self.first = mlp()
        self.second = mlp()
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.second(self.first(x)))


class Experts(nn.Module):
    """A stem, then whichever experts the caller picks. Expert i has `widths[i]` hidden units."""

    def __init__(self, widths=(11, 11, 11, 11)):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.experts = nn.ModuleList(mlp(hidden=width) for width in widths)

    def forward(self, x, picks):
        x = self.stem(x)
        for pick in picks:
            x = self.experts[pick](x)
        return x


class Dictated(nn.ModuleList):
    """Parameters "0.weight", "1.weight"... whose gradients the caller chooses: see `dictate`."""

    def __init__(self, *weights):
        super().__init__(nn.ParameterDict({"weight": weight}) for weight in weights)

    def forward(self, total, get_gradients):
        for holder, gradient in zip(self, get_gradients(), strict=True):
            if gradient is not None:
                compute = holder.weight.dtype
                holder.to(gradient.dtype)
                total = total + (holder.weight * gradient).sum().double()
                holder.to(compute)
        return total.clone()


def dictated(shape, *masters):
    """A builder of a Dictated model with one parameter of `shape` for each master dtype."""
    return lambda: Dictated(*(torch.randn(shape).to(master) for master in masters))


def dictate(gradients):
    """A loss that gives a Dictated model exactly `gradients(rank, index)`, dtypes included.

    That is a list with a tensor, or None for unused, per parameter. It travels inside a function
    so that no policy casts it.
    """

    def loss(model, rank, index):
        return model(torch.zeros((), requires_grad=True), lambda: gradients(rank, index))

    return loss


def rows(values, dtype=FP32):
    """Four equal rows: one for each rank of the largest world."""
    return torch.tensor(values, dtype=torch.float64).repeat(4, 1).to(dtype)


def assert_gradient(twins, values, name="0.weight"):
    """Every row of this parameter's gradient is `values`."""
    __tracebackhide__ = True
    shard = twins.shards[name]
    assert_shard_of(shard.grad, rows(values, shard.dtype), f"gradient of {name}")


def watch(layer):
    """A dict that holds the dtypes of the latest call of `layer`: input, weight and output."""
    seen = {}

    def record(module, args, output):
        seen.update(input=args[0].dtype, weight=module.weight.dtype, output=output.dtype)

    layer.register_forward_hook(record, prepend=True)
    return seen


def gathered_units(twins):
    """The names of the units whose parameters are whole right now."""
    return {
        twins.oracle.rules[name].unit
        for name in dict(twins.model.named_parameters())
        if not isinstance(operator.attrgetter(name)(twins.model), DTensor)
    }


# A sum of LARGE and SMALL[i] keeps SMALL[i] only in the dtypes that KEPT lists it for. Each term
# alone is exact in all four dtypes, so the outcome names the dtype of the sum and nothing else.
LARGE = 2.0**15
SMALL = [2.0**8, 2.0**5, 2.0**-8, 2.0**-14]
KEPT = {
    torch.bfloat16: [2.0**8, 0, 0, 0],
    torch.float16: [2.0**8, 2.0**5, 0, 0],
    torch.float32: [2.0**8, 2.0**5, 2.0**-8, 0],
    torch.float64: SMALL,
}
