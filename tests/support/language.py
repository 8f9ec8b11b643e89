"""A tiny language model whose head is tied to its embedding, for the tests of whole jobs."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH = 13, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 7)
        self.down = nn.Linear(7, WIDTH)
        self.gate = nn.Parameter(torch.randn(1, WIDTH))  # the last ranks hold none of it

    def forward(self, x):
        return x + self.gate * self.down(self.up(self.norm(x)).tanh())


class LanguageModel(nn.Module):
    UNITS = ("blocks.0", "blocks.1", "")

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("bias", torch.randn(VOCAB))

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens))).float() + self.bias

    @torch.no_grad()
    def generate(self, tokens, length):
        for _ in range(length):
            tokens = torch.cat([tokens, self(tokens)[:, -1:].argmin(-1)], 1)
        return tokens


def tokens_of(rank, index, length=6):
    generator = torch.Generator().manual_seed(1000 * index + rank + 1)
    tokens = torch.randint(VOCAB, (3, length), generator=generator, device="cpu")
    return tokens.to(torch.get_default_device())


def next_token_loss(model, rank, index):
    tokens = tokens_of(rank, index)
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def shard(model, fully_shard, units=LanguageModel.UNITS, **options):
    """`units` are submodules' names, or lists of them."""
    for unit in units:
        find = model.get_submodule
        fully_shard(find(unit) if isinstance(unit, str) else [*map(find, unit)], **options)
    return model
