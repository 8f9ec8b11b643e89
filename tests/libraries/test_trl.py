"""TRL's trainers at their defaults, compared with the same trainers under DDP."""

import importlib.util
import itertools
import json
import random
import re

import huggingface_hub.constants
import pytest
import torch
from accelerate import DistributedType
from datasets import Dataset
from oracle import FP32_ROUNDING, assert_same
from peft import LoraConfig, PeftModel, get_peft_model
from ranks import run_ranks
from test_examples import TORCHRUN, launch
from test_recipes import launched, recipe, run
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from transformers.distributed import DistributedConfig
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    SFTConfig,
    SFTTrainer,
)

import fsdpc

TRAINERS = {
    "sft": (SFTTrainer, SFTConfig),
    "dpo": (DPOTrainer, DPOConfig),
    "kto": (KTOTrainer, KTOConfig),
    "grpo": (GRPOTrainer, GRPOConfig),
}
GRID = list(itertools.product(TRAINERS, ["full", "lora"], ["tied", "untied"]))
ROUTES = "fsdp", "distributed_config"
WORDS = [f"w{number}" for number in range(28)]
SETTINGS = {
    "use_cpu": True,
    "report_to": "none",
    "max_steps": 3,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,  # so that a step follows an evaluation
    "learning_rate": 1e-3,  # at the default of 1e-6, a forward on stale weights would look right
}
UPDATE_TOLERANCE = 1e-4  # of the length of a weight's whole update; one bf16 rounding is 4e-3


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL would report each trainer's use. Forked ranks have already read the environment."""
    for name in "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY":
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(huggingface_hub.constants, name, True)


def save_model(folder, head, words=WORDS):
    """A tiny Llama with a tokenizer of whole words. Two ranks split its vocabulary unevenly."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=head == "tied",
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def rows(method, count):
    draw = random.Random(count)

    def text():
        return "".join(" " + word for word in draw.choices(WORDS, k=draw.randint(2, 7)))

    def row(index):
        return {
            "sft": {"text": text()},
            "dpo": {"prompt": text(), "chosen": text(), "rejected": text()},
            "kto": {"prompt": text(), "completion": text(), "label": index % 2 == 0},
            "grpo": {"prompt": text()},
        }[method]

    return Dataset.from_list([row(index) for index in range(count)])


def count_ones(completions, **_):
    return [float(completion.count("1")) for completion in completions]


def weights(model):
    return {
        name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone()
        for name, p in model.named_parameters()
    }


def sharded_by(model):
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    assert not units or len(units) > model.config.num_hidden_layers
    return {"fsdpc" if isinstance(unit, fsdpc.FSDPModule) else "torch" for unit in units}


def tune(rank, world, folder, method, tuned, route=None, impl=None, **settings):
    """Under DDP by default. Returns the weights before and after, and the log."""
    launched(rank, world, folder)
    if impl == "fsdpc":
        fsdpc.patch_torch()
    settings = SETTINGS | settings
    if route == "fsdp":
        settings["fsdp"] = True
    elif route == "distributed_config":  # for from_pretrained, also of the reference model
        settings["model_init_kwargs"] = {route: DistributedConfig(fsdp_size=world)}
        settings["save_only_model"] = True  # Trainer refuses to save such a model's optimizer
    extra = {}
    if method == "grpo":
        settings["max_completion_length"] = 8  # the default takes too long on a CPU
        extra["reward_funcs"] = count_ones
    trainer_class, config_class = TRAINERS[method]
    args = config_class(f"{route}-{impl}", **settings)
    if route == "fsdp":  # Accelerate shards only on what it takes for GPUs
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU

    set_seed(0)  # for the adapters
    model = "model"
    if tuned == "lora-again":
        base = LlamaForCausalLM.from_pretrained(model, **settings.get("model_init_kwargs", {}))
        model = get_peft_model(base, LoraConfig(init_lora_weights=False))
    trainer = trainer_class(
        model,
        args=args,
        train_dataset=rows(method, 48),
        eval_dataset=rows(method, 4 if method == "grpo" else 20),
        peft_config=LoraConfig() if tuned == "lora" else None,
        **extra,
    )
    before = weights(trainer.model)
    trainer.train()

    reference = getattr(trainer, "ref_model", None)
    assert (reference is not None) == (method in ("dpo", "kto") and tuned == "full")
    for each in filter(None, [trainer.model, reference]):
        assert sharded_by(each) == ({impl} if impl else set())
    if impl == "fsdpc":
        fsdpc.export(trainer.model, f"exported-{route}")
    return before, weights(trainer.model), trainer.state.log_history


def tune_on_two_ranks(*args, **settings):
    return run_ranks(lambda rank, world: tune(rank, world, *args, **settings), 2, timeout=180)


def assert_updated_alike(got, want, before):
    assert got.keys() == want.keys()
    lora = any("lora_" in name for name in want)
    for name, weight in want.items():
        update = (weight - before[name]).norm()
        assert (update > 0) == (".default." in name or not lora), name
        assert (got[name] - weight).norm() <= UPDATE_TOLERANCE * update, name


def assert_logged_alike(*logs):
    """AdamW would hide a gradient of the wrong scale, and the weights a wrong evaluation."""
    for name, count in ("loss", 3), ("grad_norm", 3), ("eval_loss", 2):
        got, want = ([entry[name] for entry in log if name in entry] for log in logs)
        assert len(want) == count
        assert got == pytest.approx(want, rel=FP32_ROUNDING, abs=1e-7), name


def exported(folder, name, tuned):
    if tuned == "full":
        return LlamaForCausalLM.from_pretrained(folder / name)
    return PeftModel.from_pretrained(
        LlamaForCausalLM.from_pretrained(folder / "model"), folder / name
    )


@pytest.mark.parametrize(("method", "tuned", "head"), GRID)
def test_both_routes_train_and_evaluate_as_ddp_does_and_export(tmp_path, method, tuned, head):
    """In fp32, because the bf16 policy of `fsdp=True` rounds at other places than autocast."""
    save_model(tmp_path / "model", head)
    plain = tune_on_two_ranks(tmp_path, method, tuned, bf16=False)
    for route in ROUTES:
        ours = tune_on_two_ranks(tmp_path, method, tuned, route, "fsdpc", bf16=False)
        for (_, got, log), (before, want, plain_log) in zip(ours, plain, strict=True):
            assert_updated_alike(got, want, before)
            assert_logged_alike(log, plain_log)
        assert_same(weights(exported(tmp_path, f"exported-{route}", tuned)), got, route)


@pytest.mark.parametrize("head", ["tied", "untied"])
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_a_second_adapter_as_the_reference_trains_as_under_ddp(tmp_path, method, head):
    """For an adapter that was tuned before. PEFT reshards at each switch, before backward."""
    save_model(tmp_path / "model", head)
    plain = tune_on_two_ranks(tmp_path, method, "lora-again", bf16=False)
    for route in ROUTES:
        ours = tune_on_two_ranks(tmp_path, method, "lora-again", route, "fsdpc", bf16=False)
        for (_, got, log), (before, want, plain_log) in zip(ours, plain, strict=True):
            assert any(".ref." in name for name in got)
            assert_updated_alike(got, want, before)
            assert_logged_alike(log, plain_log)


@pytest.mark.parametrize("sync_each_batch", [False, True])
def test_accumulated_gradients_train_as_under_ddp(tmp_path, sync_each_batch):
    save_model(tmp_path / "model", "tied")
    accelerator = {"gradient_accumulation_kwargs": {"sync_each_batch": sync_each_batch}}
    settings = {"bf16": False, "gradient_accumulation_steps": 3, "accelerator_config": accelerator}
    before, want, plain_log = tune_on_two_ranks(tmp_path, "sft", "full", **settings)[0]
    for route in ROUTES:
        for _, got, log in tune_on_two_ranks(tmp_path, "sft", "full", route, "fsdpc", **settings):
            assert_updated_alike(got, want, before)
            assert_logged_alike(log, plain_log)


def sampled(method, tuned, head, route):
    """Without --slow, one head and one route for each trainer, with and without LoRA."""
    turn = list(TRAINERS).index(method)
    chosen = ["untied", "tied"][turn // 2], ROUTES[(turn + (tuned == "full")) % 2]
    marks = [] if (head, route) == chosen else [pytest.mark.slow]
    return pytest.param(method, tuned, head, route, marks=marks)


@pytest.mark.parametrize(
    ("method", "tuned", "head", "route"),
    [sampled(*case, route) for case in GRID for route in ROUTES],
)
def test_the_default_of_bf16_gives_the_same_bits(tmp_path, method, tuned, head, route):
    """As DDP where Trainer uses autocast, and as FSDP2 where it uses a policy.

    Without clipping: its norm is summed in another order, and the last bit can turn a rounding.
    """
    save_model(tmp_path / "model", head)
    ours, theirs = (
        tune_on_two_ranks(tmp_path, method, tuned, *how, max_grad_norm=0)
        for how in [(route, "fsdpc"), (route, "torch") if route == "fsdp" else ()]
    )
    for (_, got, log), (before, want, their_log) in zip(ours, theirs, strict=True):
        assert_updated_alike(got, want, before)
        assert_same(got, want, "weights")
        assert_logged_alike(log, their_log)


def test_trls_own_script_runs_unedited_under_torchrun(tmp_path, monkeypatch):
    """By `distributed_config`, since no argument makes Accelerate shard on the CPU."""
    save_model(tmp_path / "model", "tied")
    before, want, _ = tune_on_two_ranks(tmp_path, "dpo", "full", bf16=False)[0]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    for split, count in ("train", 48), ("test", 20):
        lines = [json.dumps(row) for row in rows("dpo", count)]
        (tmp_path / "data" / f"{split}.jsonl").write_text("\n".join(lines))
    options = SETTINGS | {
        "model_name_or_path": "model",
        "dataset_name": "data",
        "output_dir": "tuned",
        "model_init_kwargs": json.dumps({"distributed_config": {"fsdp_size": 2}}),
        "save_strategy": "no",
        "bf16": False,
    }
    result = launch(
        importlib.util.find_spec("trl.scripts.dpo").origin,
        *(f"--{name}={value}" for name, value in options.items()),
        launcher=[*TORCHRUN, "-m", "fsdpc", "run"],
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("fully_shard is fsdpc's") == 1
    assert "nothing was sharded" not in result.stderr
    assert_updated_alike(weights(exported(tmp_path, "tuned", "full")), want, before)


def test_the_recipe_in_the_manual_exports_what_ddp_learns(tmp_path):
    """A tiny model stands in for the pretrained one, in a folder of the same name."""
    script = recipe("TRL")
    name = re.search(r'^name = "(.*)"', script, re.M)[1]
    save_model(tmp_path / name, "tied", sorted(set(re.findall(r"[\w.]+", script))))

    def run_recipe(rank, world, script):
        launched(rank, world, tmp_path)
        return weights(run(script)["model"])

    edits = [
        ("DistributedConfig(fsdp_size=dist.get_world_size())", "None"),
        ("assert isinstance", "assert not isinstance"),
        ('fsdpc.export(model, "tuned")', ""),
    ]
    want = run_ranks(run_recipe, 2, recipe("TRL", *edits), timeout=180)[0]
    run_ranks(run_recipe, 2, script, timeout=180)
    before, got = (weights(exported(tmp_path, each, "full")) for each in (name, "tuned"))
    assert_updated_alike(got, want, before)
    assert (tmp_path / "tuned" / "tokenizer.json").exists()
