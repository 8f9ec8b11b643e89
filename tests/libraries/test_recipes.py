"""The recipes of docs/libraries.md, run as they stand and compared with plain training."""

import os
import re
import warnings
from pathlib import Path

import accelerate  # noqa: F401  (once here, and not on every rank)
import lightning  # noqa: F401
import pytest
import torch
import torch.distributed as dist
from oracle import FP32_ROUNDING, assert_same, assert_shard_of
from peft import LoraConfig, PeftModel, get_peft_model
from ranks import on_ranks
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer  # noqa: F401
from transformers.distributed import DistributedConfig

import fsdpc

PAGE = Path(__file__).parents[2] / "docs" / "libraries.md"
TOLERANCE = 5 * FP32_ROUNDING  # several steps, on batches that are summed in another order


def launched(rank, world, folder):
    """Give this rank what torchrun would."""
    warnings.simplefilter("ignore")
    os.chdir(folder)
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ["TORCHELASTIC_RUN_ID"] = "test"


def recipe(heading, *edits):
    """The script under a heading, with each (old, new) of `edits` applied."""
    script = re.search(rf"^## {heading}\n.*?^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S)[
        1
    ]
    for old, new in edits:
        assert old in script
        script = script.replace(old, new)
    return script


def run(script, until=None):
    """The names that a script defines, before the line that starts with `until`."""
    names = {"__name__": "__main__"}
    exec(script[: script.index("\n" + until)] if until else script, names)
    return names


def train_plainly(model, batches, max_norm=torch.inf):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for tokens in batches:
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_sharded_like(model, plain):
    for (name, whole), p in zip(plain.named_parameters(), model.parameters(), strict=True):
        assert_shard_of(p, whole, name, TOLERANCE)


def assert_fsdpc_sharded(llama):
    sharded = [m for m in llama.modules() if isinstance(m, torch.distributed.fsdp.FSDPModule)]
    assert len(sharded) >= len(llama.model.layers)
    assert all(isinstance(module, fsdpc.FSDPModule) for module in sharded)


def assert_generates_alike(model, plain, rank):
    """Each rank stops at another length."""
    prompt = torch.arange(3, 8)[None] + rank
    lengths = {"min_new_tokens": 2 + 3 * rank, "max_new_tokens": 2 + 3 * rank}
    got, want = (
        each.generate(prompt, return_dict_in_generate=True, output_logits=True, **lengths)
        for each in (model, plain)
    )
    assert_same(got.sequences, want.sequences, "tokens")
    assert_same(torch.cat(got.logits), torch.cat(want.logits), "logits", TOLERANCE)


@on_ranks(2)
@pytest.mark.parametrize(
    "option", ["", "cpu_ram_efficient_loading=True, ", "activation_checkpointing=True, "]
)
def test_accelerate(rank, world, tmp_path, option):
    launched(rank, world, tmp_path)
    script = recipe("Accelerate", ("fsdp_version=2, ", "fsdp_version=2, " + option))
    if "checkpointing" in option:
        script = script.replace("tie_word", "use_cache=False, tie_word")
    start = run(script, until="optimizer =")
    plain = train_plainly(start["model"], start["loader"].dataset.split(8), max_norm=1.0)

    end = run(script, until="accelerator.end_training")
    model = end["model"]
    assert_fsdpc_sharded(model)
    assert_sharded_like(model, plain)
    with torch.no_grad():
        for p in model.parameters():
            p.zero_()
    end["accelerator"].load_state("checkpoint")
    assert_sharded_like(model, plain)


@on_ranks(2)
@pytest.mark.parametrize("option", ["", "activation_checkpointing=True,"])
def test_trainer(rank, world, tmp_path, option):
    launched(rank, world, tmp_path)
    script = recipe("Transformers' Trainer", ("fsdp=True,", "fsdp=True," + option))
    start = run(script, until="args =")
    tokens = torch.stack([row["input_ids"] for row in start["data"]])
    plain = train_plainly(start["model"], [tokens] * 4, max_norm=1.0)

    end = run(script)
    assert_fsdpc_sharded(end["model"])
    assert_sharded_like(end["model"], plain)
    want = plain(tokens, labels=tokens).loss.item()
    assert end["metrics"]["eval_loss"] == pytest.approx(want, rel=TOLERANCE)
    assert_generates_alike(end["model"], plain.eval(), rank)
    saved = AutoModelForCausalLM.from_pretrained("trained")
    assert saved.config.architectures == ["LlamaForCausalLM"]
    assert_sharded_like(end["model"], saved)

    end["trainer"].save_model("gathered")
    dist.barrier()
    assert_sharded_like(end["model"], AutoModelForCausalLM.from_pretrained("gathered"))

    resume = 'trainer.train(resume_from_checkpoint="output/checkpoint-2")'
    resumed = run(script.replace("trainer.train()", resume), until="metrics =")
    assert_sharded_like(resumed["model"], plain)


@on_ranks(2)
def test_trainer_with_lora(rank, world, tmp_path):
    launched(rank, world, tmp_path)
    lora = "import peft\nmodel = peft.get_peft_model(model, peft.LoraConfig(r=4))\ndata = ["
    script = recipe("Transformers' Trainer", ("data = [", lora))
    start = run(script, until="args =")
    tokens = torch.stack([row["input_ids"] for row in start["data"]])
    plain = train_plainly(start["model"], [tokens] * 4, max_norm=1.0)

    model = run(script)["model"]
    assert_fsdpc_sharded(model.get_base_model())
    assert_sharded_like(model, plain)
    assert_generates_alike(model, plain.eval(), rank)


@on_ranks(2)
def test_from_pretrained_shards_as_it_loads(rank, world, tmp_path):
    launched(rank, world, tmp_path)
    start = run(recipe("PEFT LoRA"), until="model =")
    start["base"].save_pretrained(tmp_path)
    dist.barrier()
    with fsdpc.patch_torch():
        config = DistributedConfig(fsdp_size=world)
        model = LlamaForCausalLM.from_pretrained(tmp_path, distributed_config=config).train()
    assert_fsdpc_sharded(model)
    train_plainly(model, [batch.chunk(world)[rank] for batch in start["batches"]])
    assert_sharded_like(model, train_plainly(start["base"], start["batches"]))


@on_ranks(2)
def test_lora(rank, world, tmp_path):
    launched(rank, world, tmp_path)
    script = recipe("PEFT LoRA")
    start = run(script, until="for layer")
    plain = train_plainly(start["model"], start["batches"])

    end = run(script)
    model = end["model"]
    assert isinstance(model, fsdpc.FSDPModule)
    assert_fsdpc_sharded(end["base"])
    assert_sharded_like(model, plain)
    assert_generates_alike(model, plain, rank)
    with model.disable_adapter(), plain.disable_adapter():
        assert_generates_alike(model, plain, rank)
    base = run(script, until="model =")["base"]
    assert_sharded_like(model, PeftModel.from_pretrained(base, "adapters"))


@on_ranks(2)
def test_lora_in_fp32_on_a_base_in_bf16(rank, world):
    warnings.simplefilter("ignore")

    def build():
        start = run(recipe("PEFT LoRA"), until="model =")
        config = LoraConfig(r=4, init_lora_weights=False)
        return get_peft_model(start["base"].bfloat16(), config), start["batches"][0]

    (model, tokens), (plain, _) = build(), build()
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16, torch.float32}
    for module in *model.get_base_model().model.layers, model:
        fsdpc.fully_shard(module)
    mine = tokens.chunk(world)[rank]
    model(mine, labels=mine).loss.backward()
    for part in tokens.chunk(world):
        (plain(part, labels=part).loss / world).backward()
    for (name, whole), p in zip(plain.named_parameters(), model.parameters(), strict=True):
        assert_shard_of(p.grad, whole.grad, name, FP32_ROUNDING)


@on_ranks(2)
def test_lightning(rank, world, tmp_path):
    launched(rank, world, tmp_path)
    script = recipe("Lightning")

    def plain(steps):
        start = run(script, until="strategy =")
        optimizer = start["model"].configure_optimizers()
        for _ in range(steps):
            start["model"].training_step(start["loader"].dataset.tensors).backward()
            optimizer.step()
            optimizer.zero_grad()
        return start["model"]

    end = run(script)
    assert isinstance(end["model"].net[0], fsdpc.FSDPModule)
    assert_sharded_like(end["model"], plain(4))

    path = end["trainer"].checkpoint_callback.best_model_path
    edits = ("max_epochs=4", "max_epochs=6"), ("loader)\n", f"loader, ckpt_path={path!r})\n")
    assert_sharded_like(run(recipe("Lightning", *edits))["model"], plain(6))
