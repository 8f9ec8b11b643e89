"""patch_torch: whose fully_shard a library gets, whenever and from wherever it imports it."""

import functools
import importlib.util
import sys
import types

import pytest
import torch.distributed.fsdp
from oracle import batch_loss
from ranks import on_ranks
from torch import nn

import fsdpc

SOURCES = [
    "torch.distributed.fsdp",
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed._composable.fsdp",
    "torch.distributed._composable.fsdp.fully_shard",
]


def library(source):
    """An imported module that has bound the function as `shard`."""
    module = types.ModuleType(f"library{len(sys.modules)}")
    exec(f"from {source} import fully_shard as shard", vars(module))
    sys.modules[module.__name__] = module
    return module


def is_ours(shard):
    model = shard(nn.Linear(8, 8))
    assert isinstance(model, torch.distributed.fsdp.FSDPModule)
    assert shard.state(model) is not None
    return isinstance(model, fsdpc.FSDPModule)


@on_ranks(2)
def test_libraries_use_fsdpc_until_the_patch_is_undone(rank, world):
    original = torch.distributed.fsdp.fully_shard
    libraries = [library(source) for source in SOURCES]
    patch = fsdpc.patch_torch()
    libraries += [library(source) for source in SOURCES]
    own = library("fsdpc")
    kept = functools.partial(torch.distributed.fsdp.fully_shard)
    assert all(is_ours(each.shard) for each in libraries)
    model = kept(nn.Linear(8, 8))

    patch.undo()
    assert all(each.shard is original for each in libraries)
    assert all(library(source).shard is original for source in SOURCES)
    assert not is_ours(original)
    assert not isinstance(kept(nn.Linear(8, 8)), fsdpc.FSDPModule)
    assert own.shard is fsdpc.fully_shard and is_ours(own.shard)
    assert isinstance(model, fsdpc.FSDPModule)
    batch_loss(model, rank, 0).backward()
    assert model.weight.grad is not None


def test_patches_end_in_any_order_and_after_an_error():
    original = torch.distributed.fsdp.fully_shard
    first = fsdpc.patch_torch()
    with pytest.raises(KeyError), fsdpc.patch_torch():
        first.undo()
        first.undo()
        assert torch.distributed.fsdp.fully_shard is not original
        raise KeyError
    assert torch.distributed.fsdp.fully_shard is original


def test_patching_loads_no_lazy_module(tmp_path, monkeypatch):
    (tmp_path / "lazy.py").write_text("raise ImportError('it was loaded')")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "lazy", module)
    monkeypatch.setitem(sys.modules, "blocked", None)
    spec.loader.exec_module(module)
    fsdpc.patch_torch().undo()
    with pytest.raises(ImportError, match="it was loaded"):
        vars(module)


@on_ranks(2)
def test_torchs_share_comm_ctx_takes_fsdpc_models(rank, world):
    models = [fsdpc.fully_shard(nn.Linear(8, 8)) for _ in range(2)]
    torch.distributed.fsdp.share_comm_ctx(models)
    batch_loss(nn.Sequential(*models), rank, 0).backward()
    assert all(model.weight.grad is not None for model in models)
