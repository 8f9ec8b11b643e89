"""The API and docs/compatibility.md against the installed torch, and against other torches."""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.fsdp as torchs
from ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_module

import fsdpc
from fsdpc._compat import required

PAGE = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text()
PACKAGE = Path(fsdpc.__file__).parent
NAMES = sys.modules["torch.distributed.fsdp._fully_shard"].__all__


def public_methods(cls):
    return [name for name in vars(cls) if not name.startswith("_") and name != "zero_grad"]


METHODS = public_methods(torchs.FSDPModule)


def table(heading):
    """The status of each name under a heading."""
    section = PAGE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    return dict(re.findall(r"^\| `(\w+)` \| ([\w ]+) \|", section, re.MULTILINE))


@pytest.mark.parametrize(
    "heading, names_in",
    [
        ("The package", lambda library: NAMES if library is torchs else library.__all__),
        ("Arguments of `fully_shard`", lambda it: inspect.signature(it.fully_shard).parameters),
        ("Methods of `FSDPModule`", lambda library: public_methods(library.FSDPModule)),
    ],
    ids=["package", "arguments", "methods"],
)
def test_the_tables_list_every_public_name(heading, names_in):
    statuses = table(heading)
    assert set(names_in(torchs)) <= set(statuses) <= set(names_in(fsdpc))
    assert set(statuses.values()) <= {"same", "more", "differs", "no effect"}


def stubs(ours):
    """The public methods of the installed torch for which `ours` only raises."""
    methods = {name: vars(ours.FSDPModule)[name] for name in public_methods(torchs.FSDPModule)}
    return [name for name, method in methods.items() if method.__name__ != name]


def test_every_name_is_exported_and_no_method_is_a_stub():
    assert set(NAMES) <= set(fsdpc.__all__)
    assert stubs(fsdpc) == []
    assert [name for name in METHODS if not vars(fsdpc.FSDPModule)[name].__doc__] == []


def test_the_experimental_names_are_torchs():
    theirs = pytest.importorskip("torch.distributed.fsdp.experimental")
    assert fsdpc.experimental.AllGatherInput is theirs.AllGatherInput
    for name in theirs.__all__:
        found = (inspect.signature(getattr(each, name)) for each in (fsdpc.experimental, theirs))
        assert next(found) == next(found), name


def test_the_methods_without_effect_are_those_that_the_table_says():
    source = ast.parse(inspect.getsource(fsdpc.FSDPModule)).body[0]
    statuses = table("Methods of `FSDPModule`")
    methods = {node.name: node for node in source.body if getattr(node, "name", None) in statuses}
    assert {name for name, method in methods.items() if len(method.body) == 1} == {
        name for name, status in statuses.items() if status == "no effect"
    }


def plain(default):
    if not dataclasses.is_dataclass(default):
        return default
    return {name: value for name, value in vars(default).items() if value is not None}


@pytest.mark.parametrize("name", [*NAMES, *(f"FSDPModule.{method}" for method in METHODS)])
def test_a_call_that_torch_takes_means_the_same_here(name):
    ours, theirs = (
        [(p.name, p.kind, plain(p.default)) for p in inspect.signature(found).parameters.values()]
        for found in (required.find(module.__name__, name) for module in (fsdpc, torchs))
    )
    assert ours[: len(theirs)] == theirs
    for _, kind, default in ours[len(theirs) :]:
        assert kind is inspect.Parameter.KEYWORD_ONLY and default is not inspect.Parameter.empty


def private_names(path):
    """The dotted names with a private part that a file imports from torch, or spells out."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names, imported = set(), {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
            imported[alias.asname or alias.name] = name
            names.add(name)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.add(f"{imported.get(first, first)}.{rest}")
    return {name for name in names if re.fullmatch(r"torch(\.\w+)*\._[A-Za-z][\w.]*", name)}


def test_private_names_stay_in_one_package_and_are_checked_before_use():
    needed = {f"{module}.{n}." for module, names in required.NAMES.items() for n in names.split()}
    for path in PACKAGE.rglob("*.py"):
        names = private_names(path)
        assert path.parent.name == "_compat" or not names, path
        unchecked = {n for n in names if not any(k.startswith(f"{n}.") for k in needed)}
        assert unchecked <= required.OPTIONAL, f"list {path.name}'s names in required.py"


def import_afresh():
    for name in [name for name in sys.modules if re.match(r"fsdpc(\.(?!_C$)|$)", name)]:
        del sys.modules[name]
    from fsdpc import fully_shard  # noqa: F401 - the package loads torch's side only now

    return importlib.import_module("fsdpc")


@on_ranks(1)
def test_a_torch_that_lacks_private_names_gets_one_error(rank, world):
    del torch.distributed.tensor.placement_types._StridedShard, torch.autograd._get_sequence_nr
    sys.modules["torch.distributed._composable.contract"] = None
    with pytest.raises(ImportError, match="upgrade fsdpc") as raised:
        import_afresh()
    for part in torch.__version__, "_StridedShard", "_get_sequence_nr", "contract.STATE_KEY":
        assert part in str(raised.value)


@on_ranks(1)
def test_a_method_that_a_later_torch_adds_is_refused(rank, world):
    torchs.FSDPModule.set_something_new = lambda self: None
    ours = import_afresh()
    assert stubs(ours) == ["set_something_new"]
    model = ours.fully_shard(torch.nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match="set_something_new is newer"):
        model.set_something_new()


@on_ranks(2)
def test_fsdpc_trains_without_the_names_that_older_torches_lack(rank, world):
    collectives = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_collectives"]
    del collectives.ProcessGroupAllocAllGather
    for name in "DataParallelMeshDims", "GradientReductionHandle":
        vars(torchs).pop(name, None)
    sys.modules["torch.distributed.fsdp.experimental"] = None
    # As in 2.11, which can forbid access to a storage but not allow it again.
    vars(torch._C).pop("_clear_storage_data_ptr_access_error_msg", None)
    forbidden = []
    torch._C._set_storage_data_ptr_access_error_msg = lambda *args: forbidden.append(args)
    ours = import_afresh()
    ours._compat.move_memory = None

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))
    model = distribute_module(torch.nn.Linear(2, 4), mesh)
    model.forward = lambda x: x * model.bias.to_local()
    dims = ours.DataParallelMeshDims(shard="b", replicate=("a",))
    ours.fully_shard(model, mesh=mesh, dp_mesh_dims=dims, reshard_after_forward=True)
    model(torch.full((4,), 1.0 + rank)).sum().backward()
    assert model.bias.grad.placements == (Replicate(), Shard(0))
    assert model.bias.grad.to_local().tolist() == [1.5, 1.5]
    assert forbidden == []
    with pytest.raises(NotImplementedError, match="has no ProcessGroupAlloc collectives"):
        model.set_allocate_memory_from_process_group_for_comm(True)
