"""Loops that run longer on some ranks than on others."""

import contextlib
from collections.abc import Iterator

from torch import nn

from fsdpc import _C, _compat
from fsdpc._units.model import Model, model_of, units_of
from fsdpc._units.tree import sharded_units


@contextlib.contextmanager
def join(model: nn.Module, *others: nn.Module) -> Iterator[None]:
    """Let each rank run the model as often as it likes, or not at all.

    A rank that reaches the end of the block lends its shards to the others, until all are there.
    Every rank of the mesh must enter the block, and the script's own collectives belong after it.

    Gradients may be accumulated inside, without sync. A backward with sync raises on every rank if
    another has reached the end, because that one would miss the optimizer's step.

    Args:
        model: A module with sharded units in it.
        others: Any further ones that run in the block.

    Example::

        with fsdpc.join(model), torch.no_grad():
            for batch in my_part_of_the_data:
                correct += model(batch.x).argmax(-1).eq(batch.y).sum()
        dist.all_reduce(correct)
    """
    for each in _models_in(model, *others):
        if each.lead is not None or _compat.in_backward():
            raise RuntimeError(
                "fsdpc.join cannot begin inside a forward or a backward of its model"
            )
        each.prepare(each.units[0], _C.GATHER_FOR_USER)
    models = _models_in(model, *others)
    for each in models:
        each.meet()
    yield
    models = _models_in(model, *others)
    models[0].await_join(units_of(models))
    for each in models:
        if each.units[0].buckets[0].on_any_rank([each.has_unsynced], "leaving fsdpc.join")[0]:
            each.fall_behind()
            each.note_unsettled()


def _models_in(*modules: nn.Module) -> list[Model]:
    units = (unit for module in modules for unit in sharded_units(module, "fsdpc.join"))
    return list(dict.fromkeys(map(model_of, units)))
