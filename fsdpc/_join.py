"""Loops that run longer on some ranks than on others."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from fsdpc import _C, _compat
from fsdpc._units.model import Model, model_of, units_of
from fsdpc._units.tree import sharded_units


@contextlib.contextmanager
def join(model: nn.Module, *others: nn.Module) -> Iterator[None]:
    """Let each rank run the model as often as it likes, or not at all.

    A rank that reaches the end of the block lends its shards to the others, until all are there.
    Every rank of the mesh must enter the block, and the script's own collectives belong after it.
    Inside it, Transformers' `generate()` has `synced_gpus=False` by default, since that has one.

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
    modules = model, *others
    comm = _models_in(modules)[0].units[0].buckets[0].comm
    if comm.is_joining:  # the outer block is the one that every rank enters
        yield
        return
    for each in _models_in(modules):
        if each.lead is not None or _compat.in_backward():
            raise RuntimeError(
                "fsdpc.join cannot begin inside a forward or a backward of its model"
            )
        each.prepare(each.units[0], _C.GATHER_FOR_USER)
    for each in _models_in(modules):
        each.meet()
    with contextlib.ExitStack() as stack:
        comm.is_joining = True
        stack.callback(setattr, comm, "is_joining", False)
        for module in dict.fromkeys(inner for outer in modules for inner in outer.modules()):
            stack.enter_context(_generating_alone(module))
        try:
            yield
        except Exception:
            if not comm.core.has_refused:  # in which case the other ranks have raised too
                _leave(_models_in(modules))
            raise
    _leave(_models_in(modules))


def _leave(models: list[Model]) -> None:
    models[0].await_join(units_of(models))
    for model in models:
        if model.units[0].buckets[0].on_any_rank([model.has_unsynced], "leaving fsdpc.join")[0]:
            model.fall_behind()
            model.note_unsettled()


def _models_in(modules: tuple[nn.Module, ...]) -> list[Model]:
    units = (unit for module in modules for unit in sharded_units(module, "fsdpc.join"))
    return list(dict.fromkeys(map(model_of, units)))


@contextlib.contextmanager
def _generating_alone(module: nn.Module) -> Iterator[None]:
    """Transformers' `generate()` would ask all ranks, at each token, whether they are done."""
    generate, own = getattr(type(module), "generate", None), vars(module).get("generate")
    if not callable(generate) or "synced_gpus" not in inspect.signature(generate).parameters:
        yield
        return
    bound: Any = module.generate
    vars(module)["generate"] = functools.partial(bound, synced_gpus=False)
    try:
        yield
    finally:
        del vars(module)["generate"]
        if own is not None:
            vars(module)["generate"] = own
