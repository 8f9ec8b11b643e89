"""The loading recipes of docs/checkpoints.md, run as they stand and compared with plain models."""

import os
import re
import threading
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from oracle import FP32_ROUNDING, assert_same
from ranks import on_ranks, run_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig
from transformers.distributed import DistributedConfig

import fsdpc

PAGE = Path(__file__).parents[2] / "docs" / "checkpoints.md"
PRETRAINED, META = "A pretrained model", "From the meta device"
SIZES = {"vocab_size": 65, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
CONFIGS = {
    "tied": LlamaConfig(tie_word_embeddings=True, **SIZES),
    "untied": LlamaConfig(tie_word_embeddings=False, **SIZES),
    "experts": Qwen3MoeConfig(
        num_experts=3, num_experts_per_tok=2, moe_intermediate_size=16, **SIZES
    ),
}


def load(heading, folder, *edits):
    """The model of the recipe under a heading, with each (old, new) of `edits` applied."""
    warnings.simplefilter("ignore")
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    code = re.search(rf"^## {heading}\n.*?^```py\n(.*?)^```", PAGE.read_text(), re.M | re.S)[1]
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    used = AutoConfig, AutoModelForCausalLM, DistributedConfig, StateDictOptions
    names = {each.__name__: each for each in (*used, set_model_state_dict, safetensors, torch)}
    names |= {"fsdpc": fsdpc, "dist": dist, "folder": str(folder), "device": "cpu"}
    exec(code, names)
    assert isinstance(names["model"], fsdpc.FSDPModule)
    return names["model"]


def write(kind, folder):
    """As models are published: in bf16, with a tied weight once and each expert by itself."""
    transformers.logging.disable_progress_bar()
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(CONFIGS[kind], dtype=torch.bfloat16)
        model.save_pretrained(folder)
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        assert (stored.keys() == model.state_dict().keys()) == (kind == "untied")
    dist.barrier()


def loss_of(model, rank):
    tokens = torch.randint(65, (2, 12), generator=torch.Generator().manual_seed(rank))
    return model(tokens, labels=tokens).loss


def assert_trains_like_the_file(model, folder, rank, world):
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    assert model.training
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))
    losses = [loss_of(plain, r) for r in range(world)]
    (sum(losses) / world).backward()
    (loss := loss_of(model, rank)).backward()
    assert_same(loss, losses[rank], "loss")
    shards = dict(model.named_parameters())
    assert shards.keys() == dict(plain.named_parameters()).keys()  # so ties are ties
    for name, whole in plain.named_parameters():
        assert_same(shards[name].detach().full_tensor(), whole.detach(), name)
        assert_same(shards[name].grad.full_tensor(), whole.grad, name, FP32_ROUNDING)


@on_ranks(2)
@pytest.mark.parametrize(
    ("heading", "kind"),
    [*((PRETRAINED, kind) for kind in CONFIGS), (META, "tied"), (META, "untied")],
)
def test_a_recipe_gives_fp32_masters_with_the_files_values(rank, world, heading, kind, tmp_path):
    write(kind, tmp_path)
    assert_trains_like_the_file(load(heading, tmp_path), tmp_path, rank, world)


@on_ranks(2)
def test_every_rank_may_load_the_whole_file_instead(rank, world, tmp_path):
    write("tied", tmp_path)
    by_itself = (
        "set_model_state_dict(model, state, options=options)",
        "model.load_state_dict(state)",
    )
    model = load(META, tmp_path, ("dist.get_rank() == 0", "True"), by_itself)
    assert_trains_like_the_file(model, tmp_path, rank, world)


@on_ranks(2)
def test_the_steps_that_the_manual_insists_on_are_needed(rank, world, tmp_path):
    write("tied", tmp_path)
    assert load(PRETRAINED, tmp_path, ("dtype=torch.float32, ", "")).dtype == torch.bfloat16
    assert load(META, tmp_path, ("model.to_empty(device=device)", "")).dtype == torch.bfloat16
    model = load(META, tmp_path, ("model.model.rotary_emb = ", ""))
    with pytest.raises(RuntimeError, match=r"model\.rotary_emb\.inv_freq of \w+ has no values"):
        loss_of(model, rank)

    # Its other buffer, `original_inv_freq`, is never read.
    rotary = model.model.rotary_emb
    rotary.inv_freq.copy_(type(rotary)(model.config).inv_freq)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same(loss_of(model, rank), loss_of(plain, rank))


@on_ranks(2)
def test_mixed_precision_keeps_fp32_masters(rank, world, tmp_path):
    write("tied", tmp_path)
    model = load(PRETRAINED, tmp_path, ("fsdp_size=", "fsdp_mixed_precision=True, fsdp_size="))
    assert model(torch.arange(8)[None]).logits.dtype == torch.bfloat16
    assert {param.dtype for param in model.parameters()} == {torch.float32}


def own_memory():
    """In bytes, without mapped files."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
@pytest.mark.parametrize("heading", [PRETRAINED, META])
def test_smollm2_loads_and_no_rank_holds_it_whole(heading):
    files = ["config.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)

    @torch.no_grad()
    def run(rank, world):
        seen, done = [own_memory()], threading.Event()

        def sample():
            while not done.wait(0.001):
                seen.append(own_memory())

        threading.Thread(target=sample, daemon=True).start()
        model = load(heading, folder)
        done.set()
        whole = sum(param.nbytes for param in model.parameters())
        if heading == PRETRAINED:
            assert max(*seen, own_memory()) - seen[0] < 1.1 * whole / world
        plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        assert_same(loss_of(model, rank), loss_of(plain, rank))

    run_ranks(run, 2, timeout=300)
