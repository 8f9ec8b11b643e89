"""fsdpc.flat beside torch, and the names that fsdpc loads only when they are used."""

import ast
import importlib
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import fsdpc
from fsdpc import flat


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_torchs_tensors_come_in_and_are_let_go(dtype):
    unit = flat.Unit(flat.Group(), {"w": (3, 2)}, dtype)
    for tensor in (torch.randn(3, 2), torch.randn(2, 4).t()[1:], torch.randn(2).expand(3, 2)):
        tensor = tensor.to(dtype)
        unit.load({"w": tensor})
        assert unit.gather()["w"].tolist() == tensor.tolist()
        assert unit.reduce({"w": tensor})["w"].tolist() == tensor.tolist()
        alive = weakref.ref(tensor)
    del tensor
    assert alive() is None


def test_a_lazily_negated_tensor_keeps_its_sign():
    tensor = torch.tensor([1 + 2j]).conj().imag
    assert flat.Group().all_reduce(tensor).tolist() == [-2]


def test_torch_can_train_the_shards_in_place():
    unit = flat.Unit(flat.Group(), {"a": 2, "b": 2}, {"a": torch.float32, "b": torch.bfloat16})
    torch.from_dlpack(unit.shards["a"]).add_(1)
    torch.from_dlpack(unit.shards["b"].view("int16")).view(torch.bfloat16).add_(2)
    assert [array.tolist() for array in unit.gather().values()] == [[1, 1], [2, 2]]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: torch.ones(2, requires_grad=True), "detach"),
        (lambda: torch.ones(2, device="meta"), "(?i)meta"),
        (lambda: torch.ones(2).to_sparse(), "layout"),
    ],
)
def test_a_tensor_that_torch_cannot_export_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match="the gradient of w cannot be read") as caught:
        flat.Unit(flat.Group(), {"w": 2}).reduce({"w": make()})
    assert re.search(message, str(caught.value))


@pytest.mark.parametrize("world", [1, 2, 3, 4, 7])
def test_rows_are_shared_out_as_torch_does(world):
    for rows in range(1, 10):
        whole = np.arange(rows)
        ours = [whole[flat._rows((rows,), rank, world)].tolist() for rank in range(world)]
        assert [part for part in ours if part] == [
            c.tolist() for c in torch.arange(rows).chunk(world)
        ]


@pytest.mark.slow
def test_the_manuals_script_runs_under_torchrun(tmp_path):
    page = (Path(__file__).parents[2] / "docs/flat.md").read_text()
    script = re.search(r"```python\n(.*?)```", page, re.S)[1] + "assert group.world_size == 2\n"
    (tmp_path / "script.py").write_text(script)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run = subprocess.run([*torchrun, tmp_path / "script.py"], capture_output=True, timeout=180)
    assert run.returncode == 0, run.stderr.decode()


def test_type_checkers_and_programs_see_the_same_names():
    tree = ast.parse(Path(fsdpc.__file__).read_text())
    [for_checkers] = [node.body for node in tree.body if isinstance(node, ast.If)]
    homes = {alias.name: node.module for node in for_checkers for alias in node.names}
    assert set(homes) == set(fsdpc.__all__) <= set(dir(fsdpc))
    for name, home in homes.items():
        assert getattr(fsdpc, name) is getattr(importlib.import_module(home), name)
