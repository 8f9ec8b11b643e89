"""The GPU code against NVIDIA's real compilers, headers and libraries. No test needs a card.

They come from the wheels of the `nvidia` extra, or from the toolkit. FSDPC_TEST_DRIVER can name a
libcuda, such as the toolkit's stub. With FSDPC_TEST_REQUIRE_NVIDIA set, whatever is missing fails
its tests instead of skipping them.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from fsdpc import _C

ROOT = Path(__file__).parents[2]
TOOLKIT = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
FATBIN_MAGIC = b"\x50\xed\x55\xba"

# NVIDIA's header: ours, its list of functions, and the type that we pass by value.
DECLARATIONS = {
    "cuda.h": ("cuda/driver.h", "FSDPC_DRIVER_FUNCTIONS", {}),
    "nvrtc.h": ("cuda/nvrtc.h", "FSDPC_NVRTC_FUNCTIONS", {}),
    "nccl.h": (
        "csrc/transport/nccl_api.h",
        "FSDPC_NCCL_FUNCTIONS",
        {"fsdpc_nccl_id": "ncclUniqueId"},
    ),
}


def nvidia(pattern):
    """A file of NVIDIA's, by its path inside a wheel or the toolkit."""
    wheels = [wheel for site in sys.path for wheel in sorted(Path(site).glob("nvidia/*"))]
    for folder in [*wheels, TOOLKIT, *sorted(TOOLKIT.glob("targets/*"))]:
        if found := sorted(folder.glob(pattern)):
            return found[0]
    give_up = pytest.fail if os.environ.get("FSDPC_TEST_REQUIRE_NVIDIA") else pytest.skip
    give_up(f"needs NVIDIA's {pattern}, from the CUDA Toolkit or `pip install '.[nvidia]'`")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_extension(code, *arguments):
    """Runs code beside `_C` in a new process without torch, which would load libraries itself."""
    preamble = (
        "import ctypes, importlib.util, sys\n"
        f"spec = importlib.util.spec_from_file_location('_C', {_C.__file__!r})\n"
        "_C = importlib.util.module_from_spec(spec)\n"
    )
    return run(sys.executable, "-c", preamble + textwrap.dedent(code), *arguments)


def functions_in(header):
    names = re.findall(r"^ +X\([^,]+, (\w+),", (ROOT / header).read_text(), re.MULTILINE)
    assert len(names) > 5
    return names


# ---- Declarations


def compare_with(theirs, edit=lambda text: text):
    """What the compiler has against our declarations. `edit` changes them first."""
    ours, functions, by_value = DECLARATIONS[theirs]
    text = edit((ROOT / ours).read_text())
    lines = [f"#include <{theirs}>", text]
    constants = re.findall(r"^ +FSDPC_(\w+) = ", text, re.MULTILINE)
    assert constants
    checks = [f"(int)FSDPC_{name} == (int){name}" for name in constants]
    checks += [
        f"{op}({a}) == {op}({b})" for a, b in by_value.items() for op in ("sizeof", "_Alignof")
    ]
    lines += [f'_Static_assert({check}, "{check}");' for check in checks]
    lines += [f"#define {a} {b}" for a, b in by_value.items()]
    for name in functions_in(ours):  # a macro would stand for another symbol than we look up
        lines += [f"#ifdef {name}", f"#error {name} has a newer version", "#endif"]
    lines += [
        "#define SAME(result, symbol, parameters) _Static_assert("
        "__builtin_types_compatible_p(__typeof__(&symbol), result(*) parameters), #symbol);",
        f"{functions}(SAME)",
    ]
    needed = [theirs, "cuda_runtime.h", "crt/host_config.h"] if theirs == "nccl.h" else [theirs]
    folders = [str(nvidia(f"include/{name}")).removesuffix(name) for name in needed]
    command = [*shlex.split(os.environ.get("CC", "cc")), "-std=c11", "-fsyntax-only", "-xc", "-"]
    command += [f"-I{ROOT}", f"-I{ROOT}/csrc", *(f"-isystem{folder}" for folder in folders)]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    return done.stderr if done.returncode else ""


@pytest.mark.parametrize("header", DECLARATIONS)
def test_our_declarations_are_those_of_the_real_header(header):
    assert compare_with(header) == ""


@pytest.mark.parametrize(
    ("header", "right", "wrong", "named"),
    [
        ("cuda.h", "NOT_READY = 600", "NOT_READY = 601", "CUDA_ERROR_NOT_READY"),
        ("nvrtc.h", "size_t *bytes", "int *bytes", "nvrtcGetCUBINSize"),
        ("nccl.h", "size_t count", "int count", "ncclAllGather"),
    ],
)
def test_the_comparison_notices_a_wrong_declaration(header, right, wrong, named):
    assert named in compare_with(header, lambda text: text.replace(right, wrong))


# ---- Libraries


def test_every_nccl_symbol_resolves_in_the_real_library():
    version = with_extension("print(_C.nccl_version(sys.argv[1]))", nvidia("lib/libnccl.so.2"))
    stated = re.search(r"define NCCL_VERSION_CODE (\d+)", nvidia("include/nccl.h").read_text())
    assert int(version) == int(stated[1])


def test_every_driver_symbol_resolves_in_the_real_library():
    library = os.environ.get("FSDPC_TEST_DRIVER") or nvidia("lib*/stubs/libcuda.so")
    code = "print([name for name in sys.argv[2:] if not hasattr(ctypes.CDLL(sys.argv[1]), name)])"
    assert with_extension(code, library, *functions_in("cuda/driver.h")) == "[]\n"


@pytest.mark.parametrize("version", [_C.cuda_driver_version, _C.nvrtc_version, _C.nccl_version])
def test_a_library_that_is_missing_or_another_is_named(version):
    with pytest.raises(OSError, match=r"/missing/library\.so: cannot open"):
        version("/missing/library.so")
    with pytest.raises(OSError, match=r"libc.so.6 lacks the function (cu|nvrtc|nccl)[A-Z]"):
        version("libc.so.6")


def test_a_device_needs_a_driver_and_an_exchange_table():
    table = torch.Tensor.__dlpack_c_exchange_api__
    with pytest.raises(OSError, match="cannot load NVIDIA's driver: /missing/libcuda"):
        _C.cuda_device(table, torch.empty, 2, 0, 0, "/missing/libcuda.so", ())
    with pytest.raises(ValueError, match="PyCapsule"):
        _C.cuda_device(None, torch.empty, 2, 0, 0, "/missing/libcuda.so", ())
    with pytest.raises(TypeError, match="must be str"):
        _C.cuda_device(table, torch.empty, 2, 0, 0, "/missing/libcuda.so", (None,))


# ---- Compilers


@pytest.mark.slow
def test_nvrtc_compiles_the_embedded_kernels_and_explains_a_refusal():
    code = """
        for architecture in (75, 90):
            cubin, warnings = _C.nvrtc_compile(sys.argv[1], architecture)
            assert cubin.startswith(b"\\x7fELF") and warnings == "", warnings
            for kernel in b"pack_F32_BF16", b"sum_BF16_F32_F32", b"advance", b"adamw_F32_F32_F32":
                assert b"\\0fsdpc_%s\\0" % kernel in cubin
        try:
            _C.nvrtc_compile(sys.argv[1], 11)
        except OSError as error:
            print(error)
    """
    refusal = with_extension(code, nvidia("lib*/libnvrtc.so.1[23]"))
    assert "cannot compile for sm_11" in refusal and "--gpu-architecture" in refusal


@pytest.fixture
def build(tmp_path, monkeypatch):
    """The names in setup.py, at work on a copy of the kernels."""
    shutil.copytree(ROOT / "cuda", tmp_path / "cuda")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FSDPC_NVCC", raising=False)
    return runpy.run_path(str(ROOT / "setup.py"))


@pytest.mark.slow
def test_nvcc_compiles_the_kernels_for_every_architecture(build):
    fatbin, targets = build["compile_kernels"](str(nvidia("bin/nvcc")))
    assert fatbin.startswith(FATBIN_MAGIC) and b"fsdpc_sum_BF16_F32_F32" in fatbin
    assert {"sm_75", "sm_80", "sm_90", "compute_75"} <= set(targets)


def pretend_nvcc(monkeypatch, release):
    """A toolkit whose nvcc knows only sm_90, and lists the commands to compile in ./calls."""
    path = Path("toolkit/bin/nvcc")
    path.parent.mkdir(parents=True)
    path.write_text(
        f'#!/bin/sh\ncase $1 in\n--version) echo "release {release}";;\n'
        "--list-gpu-code) echo sm_90;;\n"
        '*) echo "$@" >>calls; for last; do :; done; echo code >"$last";;\nesac\n'
    )
    path.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", "toolkit")


def test_nvcc_runs_again_only_when_the_kernels_change(build, monkeypatch):
    pretend_nvcc(monkeypatch, "12.4")
    assert '{"sm_90", "compute_75", 0}' in build["embedded_source"]()
    build["embedded_source"]()
    [call] = Path("calls").read_text().splitlines()
    assert "--fmad=false" in call
    with open("cuda/table.h", "a") as header:
        header.write("\n")
    build["embedded_source"]()
    assert len(Path("calls").read_text().splitlines()) == 2


def test_an_unfit_nvcc_stops_the_build_only_if_it_was_asked_for(build, monkeypatch, capsys):
    pretend_nvcc(monkeypatch, "11.8")
    assert "fsdpc_fatbin_architectures[] = {0}" in build["embedded_source"]()
    assert "not from CUDA 12 or 13" in capsys.readouterr().err
    monkeypatch.setenv("FSDPC_NVCC", "toolkit/bin/nvcc")
    with pytest.raises(SystemExit, match="not from CUDA 12 or 13"):
        build["embedded_source"]()


@pytest.mark.slow
def test_an_sdist_builds_without_nvcc_and_says_so(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so"))
    run(sys.executable, "setup.py", "sdist", "--dist-dir", tmp_path, cwd=copy)
    [sdist] = tmp_path.glob("*.tar.gz")
    run("tar", "-xf", sdist, "-C", tmp_path)
    source = tmp_path / sdist.name.removesuffix(".tar.gz")

    options = {"cwd": source, "env": {**os.environ, "FSDPC_NVCC": "", "PYTHONPATH": str(source)}}
    run(sys.executable, "setup.py", "build_ext", "--inplace", **options)
    info = json.loads(run(sys.executable, "-m", "fsdpc", "info", "--json", **options))
    assert info["cuda_architectures"] == [] and {"cuda", "nccl"} <= set(info["built"])
    needed = run("ldd", next(source.glob("fsdpc/_C*.so")))
    assert "libc.so" in needed and not re.search("libcuda|libnvrtc|libnccl", needed)
