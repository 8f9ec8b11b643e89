"""Imports and includes point the way that docs/architecture.md draws them."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "fsdpc"
TABLE = (ROOT / "docs/architecture.md").read_text().partition("| Layer |")[2].partition("\n\n")[0]


def listed():
    """The table's modules, from the top down. A folder without a list stands for all in it."""
    for row in TABLE.splitlines()[2:]:
        layer, modules = row.split("|")[1:3]
        folder = "".join(re.findall(r"`(\w+)/`", layer))
        names = re.findall(r"`(\w+)`", modules)
        if folder and not names:
            yield folder
        for name in names:
            yield f"{folder}.{name}".removesuffix(".__init__") if folder else name


ORDER = list(listed())


def module_at(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


def entry_of(module):
    return module if module in ORDER else module.partition(".")[0]


def imported_by(path):
    """The package's modules that it imports anywhere: also in a function, or just for a type."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            top, *parts = name.split(".")
            while parts and not exists(parts):
                parts.pop()
            if top == "fsdpc" and parts:
                yield ".".join(parts)


def exists(parts):
    path = PACKAGE.joinpath(*parts)
    return path.is_dir() or any(path.with_suffix(end).exists() for end in (".py", ".pyi"))


def sources():
    paths = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    return {module_at(path): path for path in paths if len(ast.parse(path.read_text()).body) > 1}


def test_a_module_imports_only_those_that_come_after_it():
    assert {*map(entry_of, sources()), "_C"} == set(ORDER), "list each in docs/architecture.md"
    arrows = {(a, b) for a, path in sources().items() for b in imported_by(path)}
    assert len(arrows) > 100
    upwards = [(a, b) for a, b in arrows if ORDER.index(entry_of(b)) < ORDER.index(entry_of(a))]
    assert sorted(upwards) == []


def test_no_imports_form_a_cycle_within_a_folder():
    graph = {name: set(imported_by(path)) - {name} for name, path in sources().items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)


def test_the_core_stands_alone_and_devices_and_transports_include_only_it():
    for folder in "csrc/core", "csrc/cpu", "csrc/transport", "cuda":
        sources = "".join(path.read_text() for path in (ROOT / folder).glob("*.[ch]"))
        included = set(re.findall(r'#include "(\w+)/', sources))
        # NCCL's stream and events are the CUDA device's.
        also = {"cuda"} if folder == "csrc/transport" else set()
        assert included == {"core", Path(folder).name, *also}, folder
