"""Where torch's distributed checkpoints handle an optimizer's state."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _states() -> Any:
    return importlib.import_module("torch.distributed.checkpoint.state_dict")


def around_making_state(around: Callable[[Any, Callable[[], None]], None]) -> None:
    """`around(optimizer, make)`. That steps an optimizer without state, at no learning rate."""
    _wrap(_states(), "_init_optim_state", lambda make, own: around(own, lambda: make(own)))


def before_getting_state(note: Callable[[nn.Module, Any], None]) -> None:
    """`note(model, optimizer)`."""

    def get(original: Any, model: nn.Module, optimizers: Any, info: Any) -> Any:
        for optimizer in optimizers:
            note(model, optimizer)
        return original(model, optimizers, info)

    _wrap(_states(), "_get_optim_state_dict", get)


def around_setting_state(around: Callable[..., None]) -> None:
    """`around(model, optimizer, saved, options, load)`."""

    def set_(original: Any, model: nn.Module, optimizers: Any, saved: Any, info: Any) -> None:
        for optimizer in optimizers:
            load = functools.partial(original, model, (optimizer,), saved, info)
            around(model, optimizer, saved, info, load)

    _wrap(_states(), "_load_optim_state_dict", set_)


def before_planning_a_load(fit: Callable[[Any, dict[str, Any], bool], list[Any]]) -> None:
    """`fit(destination, stored, is_partial)`; `stored` describes the checkpoint's entries by key.

    The functions that it returns are called once the plan has found all that it needs.
    """

    def set_up(
        original: Any, planner: Any, state_dict: Any, metadata: Any = None, *args: Any, **rest: Any
    ) -> None:
        if metadata is not None and planner.flatten_state_dict:
            stored = metadata.state_dict_metadata
            planner.fsdpc_changes = fit(state_dict, stored, planner.allow_partial_load)
        original(planner, state_dict, metadata, *args, **rest)

    def plan(original: Any, planner: Any) -> Any:
        result = original(planner)
        for change in vars(planner).pop("fsdpc_changes", ()):
            change()
        return result

    planners = importlib.import_module("torch.distributed.checkpoint.default_planner")
    _wrap(planners.DefaultLoadPlanner, "set_up_planner", set_up)
    _wrap(planners.DefaultLoadPlanner, "create_local_plan", plan)


def saved_names(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters by their names in a checkpoint, which leave out torch's wrappers."""
    names_of = _states()._get_fqns
    return {name: p for key, p in model.named_parameters() for name in names_of(model, key)}
