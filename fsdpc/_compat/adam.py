"""Torch's own Adam and AdamW, without DTensor's dispatch.

Their step treats each element by itself, so on tensors that are sharded alike DTensor does no more
than pass on the local ones. Working that out takes it longer than the step, on small parameters.
"""

import functools
import importlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc._compat.dtensors import local_of

_spec_of = operator.attrgetter("_spec")
_COLUMNS = 5  # parameters, gradients and three moments; the steps come next


def step_adam_locally(is_ours: Callable[[Tensor], bool]) -> None:
    """Wrap the function behind both optimizers, for groups whose first parameter `is_ours`."""
    module = importlib.import_module("torch.optim.adam")
    original = module.adam

    @functools.wraps(original)
    def adam(*args: Any, **options: Any) -> None:
        if torch.compiler.is_compiling() or len(args) != _COLUMNS + 1 or not args[0]:
            original(*args, **options)
        elif len(kinds := set(map(type, args[0]))) > 1 and any(map(is_ours, args[0])):
            for kind in sorted(kinds, key=repr):  # torch's loops refuse plain tensors among shards
                rows = [type(param) is kind for param in args[0]]
                adam(*(list(itertools.compress(column, rows)) for column in args), **options)
        elif (
            is_ours(args[0][0])
            and not options.get("differentiable")
            and DTensor not in map(type, (*args[_COLUMNS], *options.values()))
            and (columns := _locals(args[:_COLUMNS])) is not None
        ):
            original(*columns, args[_COLUMNS], **options)
            torch.autograd.graph.increment_version(args[0])
        else:
            original(*args, **options)

    list_tensors = module.Adam._init_group

    @functools.wraps(list_tensors)
    def init_group(optimizer: Any, group: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """It reads several attributes of each shard, and no watch needs to see that."""
        if torch.compiler.is_compiling() or set(map(type, group["params"])) != {DTensor}:
            return list_tensors(optimizer, group, *args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return list_tensors(optimizer, group, *args, **kwargs)

    vars(module)["adam"], module.Adam._init_group = adam, init_group


def _locals(columns: tuple[list[Any], ...]) -> list[list[Tensor]] | None:
    """None unless each has its parameter's shape, dtype and sharding, and a plain local tensor.

    Equal specs are made one object, so that the next step need not compare them.
    """
    specs, found = None, []
    for column in columns:
        if column:
            if set(map(type, column)) != {DTensor}:
                return None
            own = [*map(_spec_of, column)]
            if own != (specs := specs or own):
                return None
            if not all(map(operator.is_, own, specs)):
                for tensor, spec in zip(column, specs, strict=True):
                    tensor._spec = spec
        found.append([*map(local_of, column)])
        if not set(map(type, found[-1])) <= {Tensor}:
            return None
    return found
