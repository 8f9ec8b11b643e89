"""The demo's choice of device, and the demo on eight pretended GPUs."""

import re
import sys

import backends
import pytest
import torch
from ranks import on_ranks

from examples import train_gpt


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (1, "cpu"), (8, "cuda")])
def test_the_demo_takes_gpus_only_if_each_rank_has_one(monkeypatch, capsys, gpus, device):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(sys, "argv", ["train_gpt"])
    assert train_gpt.parse_args().device == device
    if device == "cpu":
        sys.argv += ["--device", "cuda"]
        with pytest.raises(SystemExit):
            train_gpt.parse_args()
        assert f"torch finds {gpus} for 8" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.backends("double-nccl")
@on_ranks(8, timeout=300)
def test_the_demo_learns_on_eight_pretended_gpus_as_on_fsdp2(rank, world):
    lines = []
    train_gpt.log, train_gpt.BATCH = lines.append, 1
    train_gpt.dist.init_process_group = train_gpt.dist.destroy_process_group = lambda *_, **__: None
    args = ["--device=cpu", "--dtype=fp32", "--steps=4", "--sample=2"]
    for impl in "fsdpc", "torch":
        sys.argv = ["train_gpt", *args, f"--impl={impl}"]
        train_gpt.main()
    first, last, *theirs = map(float, re.findall(r"loss (\S+)", "\n".join(lines)))
    assert last < first
    assert [first, last] == pytest.approx(theirs, abs=2e-4)
    assert backends.gpu.communicators == 1
