"""examples/finetune_trl.py on SmolLM2-135M, beside FSDP2. It downloads the model."""

import json
import re

import pytest
import torch
from test_examples import launch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import finetune_trl

ANSWERS = {
    "Where do the weights live?": "In slices, one on each rank.",
    "When are they gathered?": "Just before their layer computes.",
}


@torch.no_grad()
def loss_on_answers(source):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    total = 0.0
    for question, answer in ANSWERS.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tokens = tokenizer(answer).input_ids
        labels = torch.tensor([[-100] * len(prompt) + tokens])
        total += model(torch.tensor([prompt + tokens]), labels=labels).loss.item()
    return total / len(ANSWERS)


def test_smollm2_learns_as_on_fsdp2_and_no_rank_holds_it_whole(tmp_path):
    (data := tmp_path / "answers.json").write_text(json.dumps(ANSWERS))
    args = "--compare", "2", "--device", "cpu", "--steps", "2", "--data", data, "--output", tmp_path
    result = launch("finetune_trl.py", *args, launcher=[], timeout=900)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"sharded by (\w+)", result.stdout) == ["fsdpc", "torch"]

    tuned = loss_on_answers(tmp_path / "fsdpc")
    assert tuned == pytest.approx(loss_on_answers(tmp_path / "torch"), abs=2e-5)
    assert tuned < loss_on_answers(finetune_trl.MODEL) - 1

    whole = int(re.search(r"\((\d+) MiB\)", result.stdout)[1])
    table = re.findall(r"^(\w+) +rank (\d) +(\d+) +(\d+)$", result.stdout, re.M)
    ours = {(phase, int(rank)): int(peak) for phase, rank, peak, _ in table}
    theirs = {(phase, int(rank)): int(peak) for phase, rank, _, peak in table}
    for rank in 0, 1:
        assert whole / 2 < ours["load", rank] < whole
        assert whole / 2 < ours["export", rank] < whole
        assert ours["tune", rank] < 4 * whole  # unsharded: weights, gradients and two moments
    assert theirs["export", 0] > 1.5 * whole  # so the measure does see a gathered model


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"a question", "is not JSON"),
        (b'{"\xff": "b"}', "is not JSON"),
        (b"{}", "must look like"),
        (b'["a", "b"]', "must look like"),
        (b'{"a": 1}', "must look like"),
    ],
)
def test_unusable_data_is_refused_with_the_reason(tmp_path, content, message):
    path = tmp_path / "answers.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=f"answers.json.* {message}"):
        finetune_trl.read_chats(path)
