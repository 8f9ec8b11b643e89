"""`python -m fsdpc info`."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fsdpc import _C
from fsdpc._compat import devices

ROOT = Path(__file__).parents[2]


@pytest.fixture
def fsdpc(monkeypatch, capsys):
    """Runs the command in this process, which must stay free of NVIDIA's libraries to fork."""
    monkeypatch.setattr(devices, "why_no_cuda", lambda: "there is no GPU in this test")
    monkeypatch.setattr(devices, "DRIVER_LIBRARY", "/missing/libcuda.so.1")
    monkeypatch.setattr(devices, "nvrtc_libraries", lambda: ("/missing/libnvrtc.so.13",))
    monkeypatch.setenv("FSDPC_NCCL_LIBRARY", "/missing/libnccl.so.2")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fsdpc", *arguments])
        runpy.run_module("fsdpc", run_name="__main__")
        return capsys.readouterr().out

    return run


def test_json_lists_what_is_built_and_accounts_for_each():
    command = [sys.executable, "-m", "fsdpc", "info", "--json"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "FSDPC_CPU_KERNELS": ""}
    output = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)
    info = json.loads(output.stdout)
    assert info["built"] == ["shm", "c10d", "nccl", "cuda"]
    assert list(info["usable"]) == ["shm", "c10d"] and "gloo" in info["usable"]["c10d"]
    assert list(info["unusable"]) == ["nccl", "cuda"]
    assert ("no usable GPU" if torch.version.cuda else "without CUDA") in info["unusable"]["cuda"]
    assert info["versions"]["torch"] == torch.__version__
    assert info["instruction_set"] == _C.cpu_variants()[0]
    assert info["cuda_architectures"] == _C.cuda_architectures()


def test_text_gives_the_instruction_set_in_use_and_the_reasons(fsdpc, monkeypatch):
    monkeypatch.setenv("FSDPC_CPU_KERNELS", "reference")
    lines = [" ".join(line.split()) for line in fsdpc("info").splitlines()]
    assert f"cpu reference (of {', '.join(_C.cpu_variants())})" in lines
    assert "shm usable: for CPU ranks on one host" in lines
    assert "cuda not usable: there is no GPU in this test" in lines
    assert {"cuda driver not found", "nvrtc not found", "nccl not found"} <= set(lines)


def test_a_gpu_without_nccl_is_usable_and_says_why_nccl_is_not(fsdpc, monkeypatch):
    monkeypatch.setattr(devices, "why_no_cuda", lambda: None)
    monkeypatch.setattr(devices, "open_device", lambda device: _C.Device("reference"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A card")
    info = json.loads(fsdpc("info", "--json"))
    assert info["usable"]["cuda"] == "A card, with kernels for reference"
    assert "/missing/libnccl.so.2: cannot open" in info["unusable"]["nccl"]


def test_bad_input_is_a_usage_error(fsdpc, monkeypatch, capsys):
    monkeypatch.setenv("FSDPC_CPU_KERNELS", "mmx")
    for arguments, cause in [((), "required: command"), (("info",), "no 'mmx' kernels")]:
        with pytest.raises(SystemExit, match="2"):
            fsdpc(*arguments)
        assert cause in capsys.readouterr().err
