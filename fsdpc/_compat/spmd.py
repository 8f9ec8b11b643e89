"""Plain parameters that `spmd_types` has annotated with how the ranks' copies of them relate."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

ATTRIBUTES = "_local_type", "_partition_spec"  # in which a tensor has its annotation


class Annotation(NamedTuple):
    placements: tuple[Placement, ...]
    gradient_placements: tuple[Placement, ...]  # but replicated on the data-parallel dimensions
    types: Any
    partition: Any

    @property
    def is_whole(self) -> bool:
        """Whether every rank has all of it, and all of its gradient but for the averaging."""
        return all(placement.is_replicate() for placement in self.gradient_placements)

    def put_on(self, tensor: torch.Tensor) -> None:
        spmd = sys.modules["spmd_types"]
        spmd.assert_type(tensor, self.types, partition_spec=self.partition)


def annotation_of(
    param: torch.Tensor, name: str, mesh: DeviceMesh, data_dims: list[int]
) -> Annotation | None:
    spmd: Any = sys.modules.get("spmd_types")
    if spmd is None or isinstance(param, DTensor) or not spmd.has_local_type(param):
        return None
    types, partition = spmd.get_local_type(param), spmd.get_partition_spec(param)
    cuts = {} if partition is None else spmd.types.partition_spec_to_shard_types(partition)
    given = {**types, **cuts}
    axes = [spmd.MeshAxis.of(group) for group in mesh.get_all_groups()]
    flatten = importlib.import_module("spmd_types._mesh_axis").flatten_axes
    data_axis = flatten(tuple(axes[dim] for dim in data_dims))
    for axis, kind in given.items():
        if axis <= data_axis and kind is not spmd.R:
            raise ValueError(f"{name} is {kind} on the data-parallel axis {axis}; annotate it as R")
        if not (axis <= data_axis or axis in axes):
            raise ValueError(
                f"{name} is annotated on {axis}, which is no dimension of {mesh}; pass the whole "
                "mesh, and name its data-parallel dimensions in dp_mesh_dims"
            )
    forward: list[Placement] = [Replicate()] * mesh.ndim
    backward = list(forward)
    for dim, axis in enumerate(axes):
        if dim in data_dims or mesh.size(dim) == 1:
            continue
        kind = given.get(axis)
        if not (kind is spmd.R or kind is spmd.I or isinstance(kind, spmd.S)):
            raise ValueError(f"{name} is {kind} on {axis}; annotate it as R, I or S(dim) there")
        forward[dim] = spmd.spmd_type_to_dtensor_placement(kind)
        backward[dim] = spmd.spmd_type_to_dtensor_placement(kind.backward_type())
    omitted = dict.fromkeys(spmd.current_mesh() or (), spmd.R)
    types = {axis: kind for axis, kind in omitted.items() if axis <= data_axis} | types
    return Annotation(tuple(forward), tuple(backward), types, partition)


def is_checking() -> bool:
    return sys.modules["spmd_types"].is_type_checking()  # type: ignore[no-any-return]


def unchecked(work: Callable[..., Any], *args: Any) -> Any:
    with sys.modules["spmd_types"].no_typecheck():
        return work(*args)
