"""`python -m fsdpc run`: a program sees what it would under Python, but for `fully_shard`."""

import subprocess
import sys
import zipfile

import pytest

NOTICE, UNUSED = "fsdpc: torch's fully_shard is fsdpc's", "fsdpc: nothing was sharded"
SURROUNDINGS = """
import atexit, pickle, sys
import neighbour

class Kept: pass

def look():
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name)
    print(vars(main) is globals())
    print(type(pickle.loads(pickle.dumps(Kept()))), "torch" in sys.modules, __builtins__)

look()
atexit.register(look)
sys.exit(7)
"""
TRAINING = """
{first}
import functools
import torch
from torch.distributed.fsdp import fully_shard

model = functools.partial(fully_shard)(torch.nn.Linear(4, 4))
model(torch.ones(4)).sum().backward()
print(type(model).__mro__[1].__module__, model.bias.grad.full_tensor().tolist())
torch.distributed.destroy_process_group()
"""


def python(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.fixture
def programs(tmp_path):
    (tmp_path / "app").mkdir()
    for folder in tmp_path, tmp_path / "app":
        (folder / "neighbour.py").touch()
    for name in "app/a b.py", "app/__main__.py", "app/tool.py":
        (tmp_path / name).write_text(SURROUNDINGS)
    (tmp_path / "link.py").symlink_to("app/tool.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SURROUNDINGS)
        archive.writestr("neighbour.py", "")
    return tmp_path


@pytest.mark.parametrize(
    "target", [["app/a b.py"], ["link.py"], ["app"], ["app.zip"], ["-m", "app"], ["-mapp.tool"]]
)
def test_a_program_has_its_usual_surroundings(programs, target):
    arguments = *target, "--help", "-m", "x", "--", "", "--js"
    want, got = python(programs, *arguments), python(programs, "-m", "fsdpc", "run", *arguments)
    assert (got.returncode, got.stdout) == (want.returncode, want.stdout) and got.returncode == 7
    assert got.stderr.count(NOTICE) == got.stderr.count(UNUSED) == 1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "usage:"),
        (["-m"], "usage:"),
        (["-c", "pass"], "usage:"),
        (["absent.py"], "'absent.py': there is no such file"),
        (["-m", "absent"], "No module named absent"),
    ],
)
def test_a_program_that_is_not_there_is_named(tmp_path, arguments, complaint):
    result = python(tmp_path, "-m", "fsdpc", "run", *arguments)
    assert result.returncode != 0 and complaint in result.stderr
    assert "Traceback" not in result.stderr


def test_an_error_has_the_programs_traceback(tmp_path):
    (tmp_path / "bad.py").write_text("\n1 / 0\n")
    result = python(tmp_path, "-m", "fsdpc", "run", "bad.py")
    assert result.returncode == 1
    assert 'bad.py", line 2' in result.stderr and "ZeroDivisionError" in result.stderr
    assert UNUSED not in result.stderr


@pytest.mark.parametrize(
    "first",
    [
        "import importlib.util; importlib.util.find_spec('torch')",
        pytest.param("import torch.distributed._composable.fsdp", marks=pytest.mark.slow),
        pytest.param("import fsdpc._policy; fsdpc.patch_torch().undo()", marks=pytest.mark.slow),
        pytest.param("import fsdpc.experimental", marks=pytest.mark.slow),
        pytest.param("from fsdpc.optim import AdamW", marks=pytest.mark.slow),
        pytest.param("from fsdpc import clip_grad_norm_", marks=pytest.mark.slow),
    ],
)
def test_under_torchrun_a_script_for_fsdp2_runs_on_fsdpc_and_says_so_once(tmp_path, first):
    (tmp_path / "train.py").write_text(TRAINING.format(first=first))
    launch = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    result = python(tmp_path, *launch, "-m", "fsdpc", "run", "train.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("fsdpc._module") == result.stdout.count("[1.0, 1.0, 1.0, 1.0]") == 2
    assert result.stderr.count(NOTICE) == 1 and UNUSED not in result.stderr
