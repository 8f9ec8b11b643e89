"""`python -m fsdpc run`: a program that calls torch's `fully_shard`, run with fsdpc's."""

import atexit
import builtins
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from types import ModuleType
from typing import Any

import fsdpc

USAGE = "python -m fsdpc run (script.py | -m module) [argument ...]"
_FSDP = "torch.distributed.fsdp"


def _patch() -> None:
    """It imports nothing, because the program may be in the middle of any import."""
    original = sys.modules[_FSDP].fully_shard

    @functools.wraps(original)
    def fully_shard(*args: Any, **kwargs: Any) -> Any:
        return fsdpc.fully_shard(*args, **kwargs)

    vars(fully_shard)["fsdpc_replaces"] = original
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed.") and vars(module).get("fully_shard") is original:
            vars(module)["fully_shard"] = fully_shard


class _PatchOnImport:
    """Torch reads the environment as it loads, and the program may set that first."""

    def find_spec(self, name: str, path: Any, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name != _FSDP:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_patch(module: ModuleType) -> None:
            load(module)
            _patch()

        spec.loader.exec_module = load_and_patch
        return spec  # type: ignore[no-any-return]


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"fsdpc: {text}", file=sys.stderr, flush=True)


def _report_if_unused() -> None:
    module = sys.modules.get("fsdpc._module")
    has_failed = hasattr(sys, "last_value")
    if not (has_failed or (module and module.FSDPModule.__subclasses__())):
        _say(
            "nothing was sharded, because this process never called fully_shard. Check that the "
            "program is set to use FSDP2, and not DDP or FSDP1"
        )


def run(arguments: list[str]) -> None:
    """The program takes the place of `__main__` for good, since threads may outlast it."""
    if arguments and arguments[0].startswith("-m") and arguments[0] != "-m":
        arguments = ["-m", arguments[0][2:], *arguments[1:]]
    is_module = arguments[:1] == ["-m"]
    if len(arguments) <= is_module or (target := arguments[is_module]).startswith("-"):
        raise SystemExit(f"usage: {USAGE}")
    if not is_module and not os.path.exists(target):
        raise SystemExit(f"fsdpc: cannot run {target!r}: there is no such file")

    if _FSDP in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _PatchOnImport())
    _say("torch's fully_shard is fsdpc's in this run")
    atexit.register(_report_if_unused)

    sys.argv[:] = arguments[is_module:]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        return as_main(target)  # type: ignore[no-any-return]
    path, adds_folder = os.path.abspath(target), not getattr(sys.flags, "safe_path", False)
    if pkgutil.get_importer(path) is not None:  # a folder or an archive
        sys.path[:adds_folder] = [path]
        return as_main("__main__", alter_argv=False)  # type: ignore[no-any-return]
    if adds_folder:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main.__file__ = path
    main.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", path)
    return exec(loader.source_to_code(loader.get_data(path), path), vars(main))
