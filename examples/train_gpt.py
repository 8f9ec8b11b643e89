"""Train a small byte-level GPT with its parameters sharded over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_gpt.py

`--impl torch` runs the same code on PyTorch's FSDP2. Without torchrun it runs as one rank.
"""

import argparse
import codecs
import importlib
import math
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

IMPLS = {"fsdpc": "fsdpc", "torch": "torch.distributed.fsdp"}
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}

VOCAB = 256  # a token is one byte of UTF-8
WIDTH, HEADS, LAYERS = 128, 4, 3
CONTEXT = 64
BATCH = 16  # sequences per rank and step
PEAK_LR = 8e-3


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each is batch x heads x time x channels
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.position = nn.Parameter(0.3 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position[: tokens.size(1)]
        return self.head(self.norm(self.blocks(x))).float()


def load_text(path: Path | None) -> bytes:
    """Return the text as UTF-8 with Unix line ends, or exit with the reason it cannot be used."""
    if path is None:
        lines = "\n".join(topics.values()).splitlines()
        prose = (line for line in lines if not line.lstrip().startswith(("|", "+")))  # no tables
        return "\n".join(prose).encode()
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8").removeprefix("\ufeff")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not {error.encoding} at byte {error.start}; save it as UTF-8")
    if "\0" in text:
        sys.exit(f"error: {path} holds NUL characters; save it as plain text in UTF-8")
    data = text.replace("\r\n", "\n").replace("\r", "\n").encode()
    if len(data) <= CONTEXT:
        sys.exit(f"error: {path} has {len(data)} bytes of text; training needs {CONTEXT + 1}")
    return data


def has_native_bf16(device: str) -> bool:
    """Whether torch multiplies bf16 matrices in hardware. Emulation is far slower than fp32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    # torch reaches the instructions through oneDNN, which may be absent or told to avoid them.
    return (
        any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        and os.getenv("ONEDNN_MAX_CPU_ISA", "").upper() not in ("AVX512_CORE", "AVX512_CORE_VNNI")
    )


def log(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(model: nn.Module, tokens: Tensor, steps: int, device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_LR, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(  # a short warm-up, then a cosine
        optimizer, lambda step: min(1, (step + 1) / 20) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    windows = tokens.unfold(0, CONTEXT + 1, 1)
    losses, since = [], time.perf_counter()
    for step in range(1, steps + 1):
        # The ranks share a seed, so all draw the same global batch and each takes its own part.
        batch = windows[torch.randint(len(windows), (ranks, BATCH))[rank]].to(device).long()
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        losses.append(loss.detach())
        if step in (1, steps) or step % 25 == 0:
            total = torch.stack(losses).mean()
            dist.all_reduce(total)
            mean = total.item() / ranks  # over the ranks and the steps since the last line
            rate = len(losses) * ranks * BATCH * CONTEXT / (time.perf_counter() - since)
            log(f"step {step:4}/{steps}  loss {mean:.4f}  {rate:9,.0f} tokens/s")
            losses, since = [], time.perf_counter()


@torch.no_grad()
def sample(model: nn.Module, length: int, device: str) -> str:
    """Write `length` bytes. Every rank must call this, because a forward gathers parameters."""
    tokens = [ord("\n")]
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]], device=device))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.7).softmax(0), 1)))
    text = bytes(tokens[1:]).decode(errors="replace")
    return "".join(c for c in text if c.isprintable() or c in "\n\t")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--impl", choices=IMPLS, default="fsdpc", help="whose fully_shard (default: fsdpc)")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if each rank can have a GPU")
    add("--dtype", choices=DTYPES, help="compute dtype (default: bf16 if native, else fp32)")
    add("--data", type=Path, metavar="FILE", help="text to learn (default: Python's help topics)")
    add("--steps", type=int, default=350, help="optimizer steps (default: %(default)s)")
    add("--sample", type=int, default=300, help="bytes to generate (default: %(default)s)")
    add("--seed", type=int, default=0, help="for weights, batches and the sample (default: 0)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    ranks = int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    if args.device == "cuda" and gpus < ranks:
        parser.error(f"each rank needs a GPU, but torch finds {gpus} for {ranks}; use --device cpu")
    args.device = args.device or ("cuda" if gpus >= ranks else "cpu")
    return args


def main() -> None:
    args = parse_args()
    tokens = torch.frombuffer(bytearray(load_text(args.data)), dtype=torch.uint8)
    fsdp = importlib.import_module(IMPLS[args.impl])

    device = args.device
    if device == "cuda":
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")))
    backend = "nccl" if device == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    ranks = dist.get_world_size()
    native = has_native_bf16(device)
    dtype = args.dtype or ("bf16" if native else "fp32")

    torch.manual_seed(args.seed)
    model = GPT()
    mesh = init_device_mesh(device, (ranks,))
    policy = fsdp.MixedPrecisionPolicy(param_dtype=DTYPES[dtype], reduce_dtype=torch.float32)
    for block in model.blocks:
        fsdp.fully_shard(block, mesh=mesh, mp_policy=policy)
    fsdp.fully_shard(model, mesh=mesh, mp_policy=policy)

    size = sum(param.numel() for param in model.parameters())
    log(f"{fsdp.__name__}.fully_shard on {device}, world size {ranks}")
    log(f"computing in {dtype}, reducing in fp32 (bf16 is {'' if native else 'not '}native here)")
    log(f"{size:,} parameters, {len(tokens):,} bytes of text\n")
    train(model, tokens, args.steps, device)
    log(f"\nsample:\n{sample(model, args.sample, device)}")
    dist.barrier()  # with FSDP2, a rank that exits right after a collective may abort
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
