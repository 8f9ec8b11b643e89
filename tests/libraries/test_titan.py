"""Torchtitan's debug models by `python -m fsdpc run`, beside replicas that torch keeps whole.

The recipes are as they come, but for shorter sequences, fewer steps and a validation.
"""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

SCRIPT = Path(__file__).with_name("titan_on_cpu.py")
PYTHON = Path(sys.prefix, "titan/bin/python")  # which `make test-libraries` sets up
WHOLE = {"data_parallel_replicate_degree": 2, "data_parallel_shard_degree": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a tokenizer and a text where the recipes look for them."""
    folder = tmp_path_factory.mktemp("titan")
    tokens, text = folder / "tests/assets/tokenizer", folder / "tests/assets/c4_test"
    tokens.mkdir(parents=True)
    text.mkdir()
    words = [f"w{i}" for i in range(200)]
    numbers = {word: i for i, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(numbers, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tokens / "tokenizer.json"))
    (tokens / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    draw = random.Random(0)
    documents = (" ".join(draw.choices(words, k=draw.randrange(20, 60))) for _ in range(400))
    (text / "data.json").write_text("\n".join(json.dumps({"text": each}) for each in documents))
    return folder


def train(folder, ranks, launcher, **settings):
    """Whose modules were sharded, how each weight has changed, and the norms of the gradients."""
    environment = {
        "TITAN_SETTINGS": json.dumps(settings),
        "TITAN_RESULT": str(folder / "result.pt"),
        "HF_HOME": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
    }
    command = [PYTHON, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={ranks}", *launcher, SCRIPT, "--module=__main__"]
    result = subprocess.run(
        [*command, "--config=recipe"],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-9000:]
    norms = re.findall(r"grad_norm: +([\d.]+)", result.stdout)
    return *torch.load(folder / "result.pt"), sorted(map(float, norms))


def slow(name, *values):
    return pytest.param(*values, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("ranks", "parallelism", "others"),
    [
        pytest.param(2, {}, {"dtype": "bfloat16"}, id="default"),
        slow("accumulating", 2, {"fsdp_defer_gradient_reduction": True}, {"tokens": 1024}),
        slow("resharding", 2, {"fsdp_reshard_after_forward": "always"}, {}),
        slow("tensor-parallel", 4, {"tensor_parallel_degree": 2}, {}),
        slow("checking types", 2, {}, {"typechecking": True}),
        slow("tied", 2, {}, {"recipe": "qwen3_debugmodel"}),
        slow("experts", 2, {"expert_parallel_degree": 2}, {"recipe": "qwen3_moe_debug"}),
    ],
)
def test_a_debug_model_learns_what_it_does_unsharded(folder, ranks, parallelism, others):
    others = {"recipe": "llama3_debugmodel", "dtype": "float32"} | others
    launcher = "-m", "fsdpc", "run"
    kinds, got, norms = train(folder, ranks, launcher, parallelism=parallelism, **others)
    assert kinds == {"fsdpc._module"}
    if "expert_parallel_degree" not in parallelism:  # which needs shards, so it gets FSDP2's
        parallelism = parallelism | WHOLE
    kinds, want, plain_norms = train(folder, ranks, [], parallelism=parallelism, **others)
    assert kinds and "fsdpc._module" not in kinds
    assert len(norms) >= 3 and norms == pytest.approx(plain_norms, rel=2e-3)
    assert got.keys() == want.keys()
    errors = {name: ((got[name] - w).norm() / w.norm()).item() for name, w in want.items()}
    # Attention rounds to bf16, and AdamW magnifies that where a gradient is near zero.
    assert max(errors.values()) < (0.05 if others["dtype"] == "bfloat16" else 0.01), errors
