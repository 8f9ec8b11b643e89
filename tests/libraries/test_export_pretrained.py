"""`fsdpc.export` gives the folder that Transformers and PEFT save for the unsharded model."""

import copy
import importlib
import json
import re
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from oracle import BF16, FP32, assert_same
from ranks import on_ranks
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.distributed import DistributedConfig

import fsdpc
from fsdpc._export import contents

SIZES = {
    "vocab_size": 51,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
MODELS = {
    "tied": (hf.LlamaForCausalLM, hf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "untied": (hf.LlamaForCausalLM, hf.LlamaConfig(**SIZES)),
    "qwen3-moe": (hf.Qwen3MoeForCausalLM, hf.Qwen3MoeConfig(**SIZES, **MOE)),
    "mixtral": (hf.MixtralForCausalLM, hf.MixtralConfig(**SIZES, num_local_experts=3)),
    "llava": (
        hf.LlavaForConditionalGeneration,
        hf.LlavaConfig(
            text_config=hf.LlamaConfig(**SIZES),
            vision_config=hf.CLIPVisionConfig(**VISION, image_size=8, patch_size=4),
        ),
    ),
    "t5": (
        hf.T5ForConditionalGeneration,
        hf.T5Config(vocab_size=51, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2),
    ),
}


def build(name):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    kind, config = MODELS[name]
    return kind(copy.deepcopy(config))


def shard(model):
    for module in list(model.modules()):
        if type(module).__name__.endswith(("DecoderLayer", "T5Block")):
            fsdpc.fully_shard(module)
    return fsdpc.fully_shard(model)


def saved(model, folder):
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    return folder


def assert_same_folder(ours, theirs):
    __tracebackhide__ = True

    def read(folder):
        found = {}
        for path in folder.rglob("*.safetensors"):
            found.setdefault(path.parent.relative_to(folder), {}).update(load_file(path))
        configs = folder.rglob("*config.json")
        return found, {p.relative_to(folder): json.loads(p.read_text()) for p in configs}

    (tensors, configs), (want, want_configs) = read(ours), read(theirs)
    assert_same(tensors, want)
    for config in *configs.values(), *want_configs.values():
        for value in config.values():
            if isinstance(value, dict):
                value.pop("dtype", None)  # which Transformers leaves as it was
        if isinstance(config.get("target_modules"), list):
            config["target_modules"].sort()
    assert configs == want_configs


def assert_loads_as(folder, plain):
    __tracebackhide__ = True
    loaded, info = type(plain).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    assert_same(loaded.state_dict(), plain.state_dict())
    return loaded


@pytest.mark.parametrize("loaded", [False, True], ids=["built", "loaded"])
@pytest.mark.parametrize("name", MODELS)
@on_ranks(2)
def test_the_folder_is_what_save_pretrained_writes(rank, world, tmp_path, name, loaded):
    plain, model = build(name), build(name)
    if loaded:
        source = saved(plain, tmp_path / "source")
        plain, model = (type(plain).from_pretrained(source) for _ in range(2))
        contents.FILE_BYTES = 10_000
    config = model.config.to_dict()
    fsdpc.export(shard(model), tmp_path / "ours", dtype=BF16 if loaded else None)
    assert model.config.to_dict() == config and isinstance(model, fsdpc.FSDPModule)
    plain.to(BF16 if loaded else FP32)
    assert_same_folder(tmp_path / "ours", saved(plain, tmp_path / "theirs"))
    assert_loads_as(tmp_path / "ours", plain)


@pytest.mark.parametrize("name", ["tied", "qwen3-moe", "llava"])
@on_ranks(2)
def test_a_model_that_was_loaded_sharded_replaces_its_own_folder(rank, world, tmp_path, name):
    fsdpc.patch_torch()
    saved(plain := build(name), tmp_path)
    model = type(plain).from_pretrained(tmp_path, distributed_config=DistributedConfig(fsdp_size=2))
    assert isinstance(model, fsdpc.FSDPModule)
    with torch.no_grad():
        for param in *model.parameters(), *plain.parameters():
            param.mul_(3)
    contents.FILE_BYTES, names = 10_000, load_file(tmp_path / "model.safetensors").keys()
    fsdpc.export(model, tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == names
    assert not (tmp_path / "model.safetensors").exists()
    assert assert_loads_as(tmp_path, plain).config.architectures == [type(plain).__name__]


@pytest.mark.parametrize("name", ["tied", "untied"])
@on_ranks(2)
def test_a_head_whose_tie_differs_from_the_config_keeps_its_values(rank, world, tmp_path, name):
    plain, model = build(name), build(name)
    for each in plain, model:
        embedding = each.model.embed_tokens.weight
        each.lm_head.weight = torch.nn.Parameter(embedding * 2) if name == "tied" else embedding
    fsdpc.export(shard(model), tmp_path)
    assert_loads_as(tmp_path, plain)


@on_ranks(2)
def test_splitting_fused_experts_stays_within_two_of_them(rank, world, tmp_path):
    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    fsdpc.export(model := shard(build("qwen3-moe")), tmp_path)  # loads the code
    model.config.moe_intermediate_size = 100_000
    model = type(build("qwen3-moe"))(model.config)
    largest = model.model.layers[0].mlp.experts.gate_up_proj.nbytes
    shard(model)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    fsdpc.export(model, tmp_path)
    assert resident("VmHWM") - before < 2 * largest


@on_ranks(1)
def test_what_transformers_keeps_in_fp32_is_not_rounded(rank, world, tmp_path):
    fsdpc.export(plain := build("t5"), tmp_path, dtype=torch.float16)
    loaded = type(plain).from_pretrained(tmp_path)
    assert loaded.dtype == torch.float16
    weights = [each.encoder.block[0].layer[1].DenseReluDense.wo.weight for each in (loaded, plain)]
    assert_same(*weights)


@on_ranks(2)
def test_a_model_with_its_own_code_takes_that_along(rank, world, tmp_path):
    (code := tmp_path / f"code{rank}").mkdir()
    (code / "own_model.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    )
    sys.path.insert(0, str(code))
    kind = importlib.import_module("own_model").Own
    kind.register_for_auto_class("AutoModelForCausalLM")
    fsdpc.export(shard(kind(build("tied").config)), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["auto_map"] == {"AutoModelForCausalLM": "own_model.Own"}
    assert (tmp_path / "own_model.py").read_text() == (code / "own_model.py").read_text()


@on_ranks(2)
def test_float8_training_weights_are_written_as_their_masters(rank, world, tmp_path):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    plain, model = build("untied"), build("untied")
    convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True))
    fsdpc.export(shard(model), tmp_path)
    assert_loads_as(tmp_path, plain)


def lora(**options):
    return peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj", "v_proj"], **options})


CAUSAL = {"task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": {"default": lora()},
    "dora": {"default": lora(use_dora=True, **CAUSAL)},
    "modules to save": {"default": lora(modules_to_save=["lm_head", "input_layernorm"])},
    "embedding": {"default": lora(target_modules=["embed_tokens", "q_proj"])},
    "tokens": {"default": lora(trainable_token_indices=[1, 5])},
    "several": {"default": lora(), "other": lora(r=2, modules_to_save=["norm"])},
    "adalora": {"default": peft.AdaLoraConfig(total_step=9, target_modules=["q_proj"])},
    "prompt": {"default": peft.PromptTuningConfig(num_virtual_tokens=3, **CAUSAL)},
    "p-tuning": {
        "default": peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=5, **CAUSAL)
    },
    "prefix": {"default": peft.PrefixTuningConfig(num_virtual_tokens=3, **CAUSAL)},
}


def adapted(base, adapters):
    torch.manual_seed(1)
    (name, config), *others = copy.deepcopy(ADAPTERS[adapters]).items()
    model = peft.get_peft_model(base, config, name)
    for name, config in others:
        model.add_adapter(name, config)
    for name, param in model.named_parameters():
        if param.requires_grad or ".other." in name:
            param.detach().copy_(torch.randn(param.shape))
    return model


@pytest.mark.parametrize("adapters", ADAPTERS)
@on_ranks(2)
def test_adapters_are_what_peft_saves(rank, world, tmp_path, adapters):
    plain, model = (adapted(build("tied"), adapters) for _ in range(2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fsdpc.export(shard(model), tmp_path / "ours")
    assert not [each for each in caught if "no adapter" in str(each.message)]
    assert_same_folder(tmp_path / "ours", saved(plain, tmp_path / "theirs"))
    loaded = peft.PeftModel.from_pretrained(build("tied"), tmp_path / "ours")
    tokens = torch.arange(6)[None]
    assert_same(loaded(tokens).logits, plain.eval()(tokens).logits)


@on_ranks(1)
def test_what_an_adapters_files_cannot_hold_is_named(rank, world, tmp_path):
    model = adapted(build("tied"), "lora")
    model.get_base_model().model.norm.requires_grad_(True)
    with pytest.warns(UserWarning, match=r"model\.norm\.weight can train"):
        fsdpc.export(shard(model), tmp_path)
    outer = build("tied")
    outer.model = peft.get_peft_model(outer.model, lora())
    with pytest.raises(ValueError, match="only model has adapters"):
        fsdpc.export(outer, tmp_path)


@on_ranks(2)
def test_an_adapter_joins_the_base_that_was_loaded_sharded(rank, world, tmp_path):
    fsdpc.patch_torch()
    base = saved(build("tied"), tmp_path / "base")
    load = hf.AutoModelForCausalLM.from_pretrained
    plain = adapted(load(base), "lora")
    model = adapted(load(base, distributed_config=DistributedConfig(fsdp_size=2)), "lora")
    with warnings.catch_warnings(action="error"):
        fsdpc.export(model, tmp_path / "ours")
        fsdpc.export(model, base)
    assert_same_folder(tmp_path / "ours", saved(plain, tmp_path / "theirs"))
    tokens = torch.arange(6)[None]
    for folder in base, tmp_path / "ours":
        assert_same(load(folder)(tokens).logits, plain(tokens).logits)


@on_ranks(1)
def test_a_merged_model_replaces_its_adapter_but_not_the_reverse(rank, world, tmp_path):
    load = hf.AutoModelForCausalLM.from_pretrained
    model = adapted(load(saved(build("untied"), tmp_path / "base")), "lora")
    fsdpc.export(model, folder := tmp_path / "tuned")
    fsdpc.export(merged := copy.deepcopy(model).merge_and_unload(), folder)
    assert_loads_as(folder, merged)
    with pytest.warns(UserWarning, match="also holds a whole model"):
        fsdpc.export(model, folder)
    assert (folder / "model.safetensors").exists()


@on_ranks(2)
def test_an_adapter_that_was_added_to_the_model_itself_is_saved_alone(rank, world, tmp_path):
    models = []
    for _ in range(2):
        models.append(build("tied"))
        models[-1].add_adapter(lora(init_lora_weights=False), "own")
    fsdpc.export(shard(models[1]), tmp_path)
    loaded = peft.PeftModel.from_pretrained(build("tied"), tmp_path)
    tokens = torch.arange(6)[None]
    assert_same(loaded(tokens).logits, models[0](tokens).logits)


@pytest.mark.parametrize("adapters", [None, "modules to save"])
@on_ranks(2)
def test_compiled_and_checkpointed_layers_keep_their_names(rank, world, tmp_path, adapters):
    plain, model = build("qwen3-moe"), build("qwen3-moe")
    layers = model.model.layers
    if adapters:
        plain, model = adapted(plain, adapters), adapted(model, adapters)
    for i, layer in enumerate(layers):
        layers[i] = fsdpc.fully_shard(torch.compile(checkpoint_wrapper(layer), backend="eager"))
    fsdpc.export(torch.compile(fsdpc.fully_shard(model), backend="eager"), tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", saved(plain, tmp_path / "theirs"))
