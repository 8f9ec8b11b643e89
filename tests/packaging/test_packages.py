"""Install fsdpc as users do, into fresh environments, and train from another directory.

`make test-packages` runs these. They need a package index, git, gcc, clang, python3.10 and
python3.13.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TORCH = "torch==" + importlib.metadata.version("torch").partition("+")[0]
OLDEST_NUMPY, NEWEST_NUMPY = "numpy==1.26.*", "numpy==2.*"


def run(*command, cwd, **variables):
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MYPYPATH")}
    env.update(OMP_NUM_THREADS="1", **variables)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, f"{command}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout


class Environment:
    """A new virtual environment, and a folder to work in that holds no source of fsdpc."""

    def __init__(self, folder, python, repository):
        assert shutil.which(python), f"these tests need {python} on the PATH"
        self.folder, self.work = folder, folder / "work"
        self.python = folder / "env/bin/python"
        run(python, "-m", "venv", folder / "env", cwd=folder)
        for part in ("examples", "tests/flat"):
            shutil.copytree(repository / part, self.work / part)

    def run(self, *arguments, **variables):
        return run(self.python, *arguments, cwd=self.work, **variables)

    def install(self, *arguments, **variables):
        self.run("-m", "pip", "install", "--no-compile", *arguments, **variables)

    def build(self, *arguments, compiler):
        """Install from source. One build with nvcc, the wheel's, is slow enough."""
        assert shutil.which(compiler), f"these tests need {compiler} on the PATH"
        self.install("--no-cache-dir", *arguments, CC=compiler, FSDPC_NVCC="")
        [extension] = self.folder.glob("env/lib/*/site-packages/fsdpc/_C*.so")
        assert (b"clang version" in extension.read_bytes()) == (compiler == "clang")

    def check_numpy(self, requirement):
        script = "import fsdpc._C, numpy; print(fsdpc._C.__file__, numpy.__version__, sep='\\n')"
        extension, version = self.run("-c", script).splitlines()
        assert Path(extension).is_relative_to(self.folder / "env")
        assert version.startswith(requirement.removeprefix("numpy==").removesuffix("*"))
        assert float(self.run("examples/train_numpy.py").split()[-1]) < 1e-5

    def check_flat(self):
        assert " passed" in self.run("-m", "pytest", "-q", "tests/flat")

    def check_torch(self):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        options = ["--device", "cpu", "--dtype", "fp32", "--steps", "8", "--sample", "2"]
        output = self.run(*torchrun, "examples/train_gpt.py", *options)
        assert output.startswith("fsdpc.fully_shard on cpu, world size 2")
        first, *_, last = map(float, re.findall(r"^step .* loss (\S+)", output, re.M))
        assert last < first - 0.5
        assert {"cuda", "nccl"} <= set(
            json.loads(self.run("-m", "fsdpc", "info", "--json"))["built"]
        )


@pytest.fixture
def fresh(tmp_path, repository):
    yield lambda python=sys.executable: Environment(tmp_path, python, repository)
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # with torch, it can hold gigabytes


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of its own, whose one commit is the working tree."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def archive(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, repository, cwd=folder)
    [path] = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def wheel(archive, tmp_path_factory):
    """Built from the archive alone, in an environment without torch."""
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--no-cache-dir", archive, cwd=folder, CC="gcc")
    [path] = folder.iterdir()
    return path


def test_the_wheel_holds_the_package_with_its_types_and_nothing_else(repository, wheel):
    with zipfile.ZipFile(wheel) as contents:
        shipped = {name for name in contents.namelist() if ".dist-info/" not in name}
    [extension] = [name for name in shipped if name.endswith(".so")]
    assert shipped - {extension} == set(run("git", "ls-files", "fsdpc", cwd=repository).split())
    assert {"fsdpc/py.typed", "fsdpc/_C.pyi"} <= shipped


USER_CODE = """
import torch

import fsdpc
from fsdpc import flat, fully_shard

unit = flat.Unit(flat.Group(), {"w": (2, 3), "b": 2}, param_dtype="float16")
unit.shards["w"] -= unit.reduce({"w": unit.gather()["w"]})["w"]
model = torch.nn.Linear(2, 2)
fully_shard(model, mp_policy=fsdpc.MixedPrecisionPolicy(param_dtype=torch.bfloat16))
fsdpc.optim.AdamW(model.parameters())

# In strict mode, each of these comments is itself an error unless it hides one.
flat.Group(timeout="long")  # type: ignore[arg-type]
fsdpc.MixedPrecisionPolicy(param_dtype="bf16")  # type: ignore[arg-type]
fsdpc.misspelt  # type: ignore[attr-defined]
"""


def test_the_wheel_trains_on_the_oldest_numpy_and_is_typed(wheel, fresh):
    env = fresh()
    env.install(f"{wheel}[bf16]", TORCH, OLDEST_NUMPY, "pytest")
    env.check_numpy(OLDEST_NUMPY)
    env.check_flat()
    env.check_torch()
    report = json.loads(env.run("-m", "fsdpc", "check", "--json", "--only", "machine", "one-rank"))
    assert [stage["status"] for stage in report["stages"]] == ["passed", "passed"]
    (env.work / "user.py").write_text(USER_CODE)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", env.python]
    run(*mypy, "user.py", cwd=env.work)


@pytest.mark.parametrize("source, compiler", [("archive", "clang"), ("git", "gcc")])
def test_a_source_install_trains(source, compiler, archive, repository, fresh):
    env = fresh()
    env.install(TORCH, NEWEST_NUMPY)
    env.build(archive if source == "archive" else f"git+{repository.as_uri()}", compiler=compiler)
    env.check_numpy(NEWEST_NUMPY)
    env.check_torch()


@pytest.mark.parametrize(
    "python, numpy, compiler",
    [("python3.10", OLDEST_NUMPY, "clang"), ("python3.13", NEWEST_NUMPY, "gcc")],
)
def test_the_oldest_and_newest_python_train_without_torch(python, numpy, compiler, archive, fresh):
    env = fresh(python)
    env.install(numpy, "ml_dtypes", "pytest")
    env.build("--no-deps", archive, compiler=compiler)
    env.check_numpy(numpy)
    env.check_flat()
    env.run("-m", "compileall", "-q", *env.folder.glob("env/lib/*/site-packages/fsdpc"))
