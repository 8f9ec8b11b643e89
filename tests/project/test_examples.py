"""The example scripts, launched as their docstrings say."""

import codecs
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import train_gpt, train_vlm

EXAMPLES = Path(train_gpt.__file__).parent
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
TEXT = "Grüße, 世界! The quick brown fox jumps over the lazy dog.\n" * 4


def launch(script, *args, launcher=TORCHRUN, timeout=180):
    command = [sys.executable, *launcher, EXAMPLES / script, *args]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", env=env
    ) as process:
        try:
            output = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # torchrun passes this on to its ranks, unlike SIGKILL
    return subprocess.CompletedProcess(command, process.returncode, *output)


def losses(result):
    assert result.returncode == 0, result.stderr
    return [float(loss) for loss in re.findall(r"^step .* loss (\S+)", result.stdout, re.M)]


@pytest.mark.slow
def test_gpt_learns_alike_on_fsdpc_and_fsdp2():
    args = ["--device", "cpu", "--dtype", "fp32", "--steps", "8", "--sample", "10"]
    ours = launch("train_gpt.py", *args)
    theirs = launch("train_gpt.py", *args, "--impl", "torch")

    first, last = losses(ours)
    assert last < first - 0.5
    assert [first, last] == pytest.approx(losses(theirs), abs=2e-4)
    assert ours.stdout.startswith("fsdpc.fully_shard on cpu, world size 2\ncomputing in fp32")
    assert theirs.stdout.startswith("torch.distributed.fsdp.fully_shard")
    assert ours.stdout.partition("sample:\n")[2].strip()


@pytest.mark.slow
def test_gpt_runs_without_torchrun_on_the_shortest_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(b"abcde" * 13)
    args = ["--device", "cpu", "--data", path, "--steps", "3", "--sample", "2"]
    result = launch("train_gpt.py", *args, launcher=[])

    first, last = losses(result)
    assert last < first
    assert "world size 1" in result.stdout
    assert f"{train_gpt.CONTEXT + 1} bytes of text" in result.stdout


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_data_is_the_same_however_it_was_saved(tmp_path, mark, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert train_gpt.load_text(path) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 bytes of text; training needs 65"),
        (b"x" * 64, "has 64 bytes of text; training needs 65"),
        ("Grüße ".encode("latin-1") * 20, "is not utf-8 at byte 2; save it as UTF-8"),
        (codecs.BOM_UTF8 + b"ab\xff", "is not utf-8 at byte 5"),
        (TEXT.encode("utf-16")[:-1], "is not utf-16"),
        ("no mark ".encode("utf-16-le") * 20, "holds NUL characters"),
    ],
    ids=["empty", "short", "latin-1", "stray-byte", "cut-utf-16", "unmarked-utf-16"],
)
def test_unusable_data_is_refused_with_the_reason(tmp_path, content, message):
    path = tmp_path / "text.txt"
    path.write_bytes(content)
    with pytest.raises(SystemExit, match=re.escape(f"error: {path} {message}")):
        train_gpt.load_text(path)


def test_unreadable_data_is_refused_with_the_reason(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot read .*missing.txt: No such file"):
        train_gpt.load_text(tmp_path / "missing.txt")
    with pytest.raises(SystemExit, match=r"cannot read .*: Is a directory"):
        train_gpt.load_text(tmp_path)


def test_emulated_bf16_is_not_called_native(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx512_core")
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert not train_gpt.has_native_bf16("cpu")

    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")
    assert train_gpt.has_native_bf16("cpu") == torch.backends.mkldnn.is_available()

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True})
    assert not train_gpt.has_native_bf16("cpu")


@pytest.mark.slow
def test_mixed_grad_dtypes_example_trains():
    result = launch("mixed_grad_dtypes.py")

    seen = losses(result)
    assert len(seen) == 5
    assert seen == sorted(set(seen), reverse=True)
    assert result.stdout.count("backward of second runs in torch.float32") == 5
    assert result.stdout.count("backward of first runs in torch.bfloat16") == 5
    assert "WRONG" not in result.stdout


@pytest.mark.slow
def test_mixed_grad_dtypes_example_fails_on_fsdp2_as_the_readme_says():
    result = launch("mixed_grad_dtypes.py", "--impl", "torch")

    readme = (EXAMPLES.parent / "README.md").read_text()
    if result.returncode:
        said, output = "FSDP reduce-scatter expects uniform gradient dtype", result.stderr
    else:
        said, output = "WRONG: second computed with the weights of an earlier step", result.stdout
    assert said in output and said in readme


@pytest.mark.slow
def test_vlm_learns_from_uneven_batches_and_counts_each_held_out_image_once():
    result = launch("train_vlm.py", "--device", "cpu", "--steps", "100")

    seen = losses(result)
    assert seen[-1] < seen[0] / 5
    first, second = map(int, re.search(r"images, by rank: \[(\d+), (\d+)", result.stdout).groups())
    assert 0 < first < 100 and 0 < second < 100
    assert first != second  # so at some step only one rank called the tower
    assert "held-out images, by rank: [104, 96]" in result.stdout  # four batches, and three
    right, total = map(int, re.search(r"every word: (\d+) of (\d+)", result.stdout).groups())
    assert total == train_vlm.HELD_OUT
    assert total / 4 < right <= total  # without looking, one caption in 48 is right


ENDS_ON_A_COLLECTIVE = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from fsdpc import fully_shard

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,)))
model(torch.ones(2, 8)).sum().backward()
for _ in range(3):
    dist.all_reduce(torch.ones(3))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_script_that_ends_on_a_collective_exits_cleanly(tmp_path):
    (tmp_path / "script.py").write_text(ENDS_ON_A_COLLECTIVE)
    result = launch(tmp_path / "script.py")
    assert result.returncode == 0, result.stderr
