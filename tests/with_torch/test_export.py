"""`fsdpc.export` writes what a plain model holds, and leaves a folder either old or new."""

import contextlib
import copy
import errno
import fcntl
import itertools
import json
import os
import re
import resource
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from meshes import mesh_of, one_backward
from oracle import BF16, assert_same
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from toys import MIXED, Stack, mlp

import fsdpc
from fsdpc._export import contents, whole
from fsdpc._export.folder import Stage

pytest.importorskip("safetensors", "0.8")  # the GPU check runs offline
from safetensors.torch import load_file, load_model, save_file

INDEX = "model.safetensors.index.json"


class Varied(Stack):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.7))
        self.row = nn.Parameter(torch.randn(1, 3, 5))  # which leaves ranks without rows
        self.half_precision = nn.Parameter(torch.randn(3).half())
        self.register_buffer("count", torch.tensor(2**40 + 1))
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("strided", torch.tensor([[-0.0, torch.nan], [torch.inf, 0.1]]).t())
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.register_buffer("cache", torch.ones(2), persistent=False)


def twins(build=Stack, seed=0):
    torch.manual_seed(seed)
    return (plain := build()), copy.deepcopy(plain)


def shard(model, library=fsdpc, **options):
    for unit in model.first, model.second, model:
        library.fully_shard(unit, **options)
    return model


def read(folder):
    """As a loader does, by the index."""
    index = json.loads((folder / INDEX).read_text())
    files = {name: load_file(folder / name) for name in set(index["weight_map"].values())}
    assert index["weight_map"] == {key: name for name, file in files.items() for key in file}
    tensors = {key: files[name][key] for key, name in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in tensors.values())
    return tensors


def assert_holds(folder, plain, dtype=None):
    __tracebackhide__ = True
    got, want = read(folder), plain.state_dict()
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        tensor = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        assert_same(got[name], tensor.cpu(), name)


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(whole, "_LEAST_BYTES", 96)


# ---- What is written


@pytest.mark.backends("shm", "hosts", "double-nccl", "cuda")
@pytest.mark.parametrize("dtype", [None, BF16])
@on_ranks(3)
def test_every_kind_of_tensor_is_written_and_only_floats_are_cast(rank, world, tmp_path, dtype):
    plain, model = twins(Varied)
    shard(model).count += rank
    with torch.inference_mode():
        fsdpc.export(model, str(tmp_path / "a" / "b"), dtype=dtype)
    assert_holds(tmp_path / "a/b", plain, dtype)
    assert sorted(os.listdir(tmp_path / "a/b")) == ["model.safetensors", INDEX]


LAYOUTS = {
    "columns": lambda m: shard(m, shard_placement_fn=lambda p: Shard(p.ndim - 1)),
    "hybrid": lambda m: shard(m, mesh=mesh_of(replicas=2, shards=2)),
    "ignored": lambda m: shard(m, ignored_params={m.head.weight, m.first[0].bias}),
    "offloaded": lambda m: shard(m, offload_policy=fsdpc.CPUOffloadPolicy(pin_memory=False)),
    "fsdp2": lambda m: shard(m, torch.distributed.fsdp),
    "replicas on separate meshes": lambda m: shard(m, mesh=mesh_of(a=2, b=2)["b"]),
    "unsharded": lambda m: m,
    "ddp": nn.parallel.DistributedDataParallel,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(4)
def test_any_layout_gives_the_plain_models_tensors(rank, world, tmp_path, layout):
    plain, model = twins()
    fsdpc.export(LAYOUTS[layout](model), tmp_path)
    if "separate" in layout:
        dist.barrier()
    assert_holds(tmp_path, plain)


@on_ranks(6)
def test_tensor_parallel_weights_are_put_back_in_order(rank, world, tmp_path):
    mesh = mesh_of(data=3, tensor=2)
    plain, model = twins(lambda: nn.Sequential(*(mlp(hidden=rows) for rows in (12, 7, 3))))
    for block in model:
        parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fsdpc.fully_shard(model, mesh=mesh["data"], ignored_params={model[0][0].bias})
    fsdpc.export(model, tmp_path)
    assert_holds(tmp_path, plain)


@on_ranks(4)
def test_every_pair_of_placements_is_read_as_torch_lays_it_out(rank, world, tmp_path):
    mesh, kinds = mesh_of(a=2, b=2), [Replicate(), Shard(0), Shard(1)]
    kinds.append(_StridedShard(0, split_factor=2))
    plain, model = twins(nn.Module)
    for i, placements in enumerate(itertools.product(kinds, kinds)):
        plain.register_buffer(f"b{i}", values := torch.randn(16, 5))
        model.register_buffer(f"b{i}", distribute_tensor(values, mesh, placements))
    fsdpc.export(model, tmp_path)
    assert_holds(tmp_path, plain)

    model.b0 = distribute_tensor(plain.b0, mesh, [Partial(), Shard(0)])
    with pytest.raises(ValueError, match="b0 is not cut into the parts"):
        fsdpc.export(model, tmp_path)


@on_ranks(4)
def test_a_model_on_part_of_the_ranks_needs_only_those(rank, world, tmp_path):
    mesh = mesh_of(models=2, shards=2)["shards"]
    if rank >= 2:
        plain, model = twins()
        fsdpc.export(shard(model, mesh=mesh), tmp_path)
        assert_holds(tmp_path, plain)


@pytest.mark.parametrize("sharded", [True, False])
@on_ranks(2)
def test_a_tied_weight_is_written_once(rank, world, tmp_path, sharded):
    def build():
        model = Stack()
        model.second[0].weight = model.first[0].weight
        return model

    plain, model = twins(build)
    fsdpc.export(shard(model) if sharded else model, tmp_path)
    assert plain.state_dict().keys() - read(tmp_path).keys() == {"second.0.weight"}
    load_model(loaded := build(), tmp_path / "model.safetensors")
    assert_same(loaded.state_dict(), plain.state_dict())


@on_ranks(2)
def test_wrappers_leave_no_trace_in_the_names_and_stay_in_the_model(rank, world, tmp_path):
    plain, model = twins()
    model.first = torch.compile(checkpoint_wrapper(model.first), backend="eager")
    model.second[0] = torch.compile(model.second[0], backend="eager")
    model.second = checkpoint_wrapper(model.second)
    model = torch.compile(shard(model), backend="eager")
    before = list(model.named_modules())
    fsdpc.export(model, tmp_path)
    assert_holds(tmp_path, plain)
    assert list(model.named_modules()) == before


@pytest.mark.backends("shm", "double-nccl", "cuda")
@on_ranks(2)
def test_masters_are_written_and_training_goes_on_with_the_same_bits(rank, world, tmp_path):
    models = [shard(each, mp_policy=MIXED, reshard_after_forward=False) for each in twins()]
    optimizers = [fsdpc.optim.AdamW(each.parameters(), lr=0.1) for each in models]
    plain = Stack()
    for step in range(3):
        plain.load_state_dict({k: v.full_tensor() for k, v in models[0].state_dict().items()})
        models[1].first.unshard()
        random = torch.get_rng_state()
        fsdpc.export(models[1], tmp_path / f"{step}")
        assert_holds(tmp_path / f"{step}", plain)
        assert torch.equal(random, torch.get_rng_state())
        assert_same(*(one_backward(each, rank, step) for each in models))
        fsdpc.export(models[1], tmp_path / "with gradients")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@on_ranks(2)
def test_one_rank_exports_alone_inside_gathered(rank, world, tmp_path):
    plain, model = twins()
    with fsdpc.gathered(shard(model, mp_policy=MIXED)):
        if rank == 1:
            fsdpc.export(model, tmp_path)
            assert_holds(tmp_path, plain)
            fsdpc.export(model.head, tmp_path / "absent" / "..")
            assert_holds(tmp_path, plain.head)
    for part in model, model.head:
        with (
            fsdpc.gathered(model, mixed_precision=True),
            pytest.raises(ValueError, match="outside"),
        ):
            fsdpc.export(part, tmp_path)


@on_ranks(2)
def test_a_large_model_takes_several_files(rank, world, tmp_path):
    contents.FILE_BYTES = 800
    plain, model = twins()
    fsdpc.export(shard(model), tmp_path)
    assert_holds(tmp_path, plain)
    names = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    assert sorted(os.listdir(tmp_path)) == [*names, INDEX]


def test_progress_goes_to_stderr_and_no_process_group_is_needed(tmp_path, capsys):
    plain, model = twins(lambda: nn.Linear(512, 1024, bias=False))
    fsdpc.export(model, tmp_path)
    assert_holds(tmp_path, plain)
    out, err = capsys.readouterr()
    assert not out and err.startswith(f"fsdpc: exporting to {tmp_path}: 0.0 of 2.0 MiB, 0%\n")
    assert err.endswith("2.0 of 2.0 MiB, done\n")


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@on_ranks(2)
def test_no_rank_needs_more_than_two_of_the_largest_tensor(rank, world, tmp_path):
    fsdpc.export(shard(Stack()), tmp_path)  # loads the code
    model = nn.Sequential(*(nn.Linear(2048, 2049 - i, bias=False) for i in range(6)))
    largest = model[0].weight.nbytes
    fsdpc.fully_shard(model)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    fsdpc.export(model, tmp_path)
    assert resident("VmHWM") - before < (2 if rank == 0 else 0.5) * largest


# ---- The folder


@pytest.mark.parametrize("links", [True, False])
def test_old_weights_go_and_all_else_stays(tmp_path, monkeypatch, links):
    (folder := tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(folder)
    (folder / "checkpoint-1").mkdir()
    kept = ["tokenizer.json", "model.bin", "ema.safetensors", "checkpoint-1/model.safetensors"]
    stale = ["model-00002-of-00007.safetensors", "pytorch_model.bin", "adapter_config.json", "odd"]
    for name in *kept, *stale, "../blob":
        (folder / name).write_text(name)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": "odd", "b": "../blob"}}))
    (folder / "model.safetensors").symlink_to("../blob")  # as in a download cache
    monkeypatch.chdir(folder)
    if not links:
        monkeypatch.setattr(os, "symlink", lambda *_, **__: fail(errno.EOPNOTSUPP))

    for seed, name in enumerate([".", tmp_path / "link"]):
        plain, model = twins(seed=seed)
        fsdpc.export(model, name)
        assert_holds(Path(), plain)
    assert {*os.listdir()} == {*kept[:3], "checkpoint-1", "model.safetensors", INDEX}
    assert all(Path(name).read_text() == name for name in (*kept, "../blob"))
    assert (tmp_path / "link").is_symlink() and not any(map(os.path.islink, os.listdir()))


def fail(number):
    raise OSError(number, os.strerror(number))


def test_a_model_may_be_mapped_from_the_folder_that_it_replaces(tmp_path):
    plain, model = twins()
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    fsdpc.export(model, tmp_path, dtype=BF16)
    assert_holds(tmp_path, plain, BF16)
    assert_same(model.state_dict(), plain.state_dict())


@on_ranks(1)
def test_permissions_follow_the_umask(rank, world, tmp_path):
    os.umask(0o027)
    fsdpc.export(Stack(), folder := tmp_path / "new")
    assert [p.stat().st_mode & 0o777 for p in (folder, *folder.iterdir())] == [0o750, 0o640, 0o640]


def export_until(change, model, folder):
    """In a child, which is killed before that change to the disk. Returns whether it was."""
    if (child := os.fork()) == 0:
        count = itertools.count()

        def watch(event, args):
            is_change = re.fullmatch(r"open|os\.(rename|remove|link|symlink|mkdir|rmdir)", event)
            if is_change and next(count) == change:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        with contextlib.suppress(Exception):
            fsdpc.export(model, folder)
            os._exit(0)
        os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize(
    "old_bytes",
    [pytest.param(None, marks=pytest.mark.slow), 1000, pytest.param(800, marks=pytest.mark.slow)],
)
def test_a_kill_at_any_point_leaves_the_old_files_or_the_new(tmp_path, old_bytes):
    def body(rank, world):
        dist.destroy_process_group()
        warnings.filterwarnings("ignore", ".*fork")
        old, new = twins(seed=1)[0], twins(seed=2)[0]

        def prepare(folder):
            folder.mkdir()
            (folder / "tokenizer.json").write_text("mine")
            if old_bytes:
                contents.FILE_BYTES = old_bytes
                fsdpc.export(old, folder)
            contents.FILE_BYTES = 800
            return visible(folder)

        before = prepare(tmp_path / "whole")
        fsdpc.export(new, tmp_path / "whole")
        after, outcomes = visible(tmp_path / "whole"), []
        for change in itertools.count():
            prepare(folder := tmp_path / f"{change}")
            if not export_until(change, new, folder):
                return outcomes
            outcomes.append([before, after].index(visible(folder)))
            hidden = [path.name for path in folder.glob(".*/**/*")]
            assert not [name for name in hidden if name.endswith((".json", ".safetensors"))]
            fsdpc.export(new, folder)  # which also clears up
            assert visible(folder) == after and sorted(os.listdir(folder)) == sorted(after)

    [outcomes] = run_ranks(body, 1)
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 10 and outcomes.count(1) > 5


# ---- Errors


@pytest.mark.parametrize("fault", ["full", "file", "permission", "commit"])
@on_ranks(2)
def test_the_writers_error_is_raised_on_every_rank(rank, world, tmp_path, fault):
    plain, model = twins()
    fsdpc.export(shard(model), tmp_path)
    folder, limits = tmp_path, resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        if fault == "full":
            number = errno.EFBIG
            resource.setrlimit(resource.RLIMIT_FSIZE, (1200, limits[1]))
            patch.setattr(sys, "stderr", None)
        elif fault == "file":
            number, folder = errno.ENOTDIR, tmp_path / INDEX
        elif fault == "permission":
            patch.setattr(Path, "mkdir", lambda *_, **__: fail(errno.EACCES))
            number = errno.EACCES
        else:
            patch.setattr(os, "link", lambda *_, **__: fail(errno.ENOSPC))
            number = errno.ENOSPC
        with pytest.raises(OSError, match=f"export to {folder} failed on rank 0") as raised:
            fsdpc.export(model, folder, dtype=BF16)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == number
    dist.barrier()
    assert_holds(tmp_path, plain)
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", INDEX]
    dist.barrier()
    fsdpc.export(model, tmp_path, dtype=BF16)
    assert_holds(tmp_path, plain, BF16)


@on_ranks(2)
def test_what_cannot_be_written_is_named_before_the_folder_is_made(rank, world, tmp_path):
    folder = tmp_path / "new"
    with torch.device("meta"):
        empty = Stack()
    with pytest.raises(ValueError, match=r"first\.0\.weight has no values"):
        fsdpc.export(shard(empty), folder)
    model = shard(Stack())
    for value, message in [
        (torch.eye(2).to_sparse(), "odd is not a dense tensor"),
        (torch.ones(2, dtype=torch.complex128), "odd: safetensors cannot hold torch.complex128"),
        (torch.ones(2, device="meta" if rank else "cpu"), "on rank 1: odd has no values"),
        (torch.ones(2) if rank else None, "model is 10 tensors.* on rank 0 but 11 tensors"),
    ]:
        model.register_buffer("odd", value)
        with pytest.raises(ValueError, match=message):
            fsdpc.export(model, folder)
    with pytest.raises(ValueError, match=r"dtype is None on rank 0 but torch\.bfloat16 on rank 1"):
        fsdpc.export(model, folder, dtype=BF16 if rank else None)
    with pytest.raises(ValueError, match=r"folder is .*0 on rank 0 but .*1 on rank 1"):
        fsdpc.export(model, folder / f"{rank}")
    assert not folder.exists()


@on_ranks(2)
def test_two_models_that_meet_in_one_folder_do_not_replace_each_other(rank, world, tmp_path):
    plain, model = twins(mlp if rank else Stack)
    fsdpc.fully_shard(model, mesh=mesh_of(stages=2, shards=1)["shards"])
    if rank == 0:  # which writes first, and ends only when rank 1 has found the folder taken
        commit = Stage.commit
        Stage.commit = lambda *args: (dist.barrier(), dist.barrier(), commit(*args))
        fsdpc.export(model, tmp_path)
        dist.barrier()
        assert_holds(tmp_path, plain)
        return

    def flock(file, how, real=fcntl.flock):
        if how == fcntl.LOCK_EX:
            dist.barrier()
        real(file, how)

    fcntl.flock = flock
    dist.barrier()
    with pytest.raises(ValueError, match="its own folder"):
        fsdpc.export(model, tmp_path)
    dist.barrier()


@on_ranks(2)
def test_a_rank_that_exports_alone_is_told_so(rank, world, tmp_path):
    one_backward(model := shard(Stack()), rank, 0)
    with pytest.raises(RuntimeError, match="diverged" if rank else "export needs every rank"):
        one_backward(model, rank, 1) if rank else fsdpc.export(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": {}}, TypeError, "takes an nn.Module, not dict"),
        ({"folder": None}, TypeError, "folder must be a path"),
        ({"folder": ""}, ValueError, "folder is empty"),
        ({"dtype": "bfloat16"}, TypeError, "must be a torch.dtype"),
        ({"dtype": torch.int8}, ValueError, "floating-point"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        fsdpc.export(**{"model": Stack(), "folder": tmp_path, **change})
    assert not os.listdir(tmp_path)
