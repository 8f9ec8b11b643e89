"""Transformers' `generate()` with its defaults, on ranks that have unequally many prompts."""

import copy

import torch
import torch.distributed as dist
from oracle import assert_same
from ranks import on_ranks
from transformers import LlamaConfig, LlamaForCausalLM

import fsdpc


@on_ranks(2, pg_timeout=20)
def test_inside_join_each_rank_generates_as_much_as_it_likes(rank, world):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16}
    plain = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes))
    model = copy.deepcopy(plain)
    for module in *model.model.layers, model:
        fsdpc.fully_shard(module)
    with fsdpc.join(model):
        for index in range(1 + 2 * rank):
            prompt = torch.tensor([[3 + rank, 5 + index]])
            options = {"max_new_tokens": 2 + index, "do_sample": False, "pad_token_id": 0}
            assert_same(model.generate(prompt, **options), plain.generate(prompt, **options))
    dist.barrier()
    assert "generate" not in vars(model)
