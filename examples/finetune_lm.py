"""Fine-tune a pretrained language model on a text, and save it for plain Transformers.

    torchrun --standalone --nproc-per-node 2 examples/finetune_lm.py --output tuned

Needs `pip install transformers`. `--impl torch` runs the same code on PyTorch's FSDP2.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import fsdpc

IMPLS = {"fsdpc": "fsdpc", "torch": "torch.distributed.fsdp"}
CONTEXT = 64
BATCH = 2  # sequences per rank and step


def read_text(path: Path | None) -> str:
    if path is None:
        return " ".join(topics["specialnames"].split())
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"error: {path} is not UTF-8; save it as UTF-8")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--impl", choices=IMPLS, default="fsdpc", help="whose fully_shard (default: fsdpc)")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if available, else cpu")
    add("--model", default="distilbert/distilgpt2", help="name or folder (default: %(default)s)")
    add("--data", type=Path, metavar="FILE", help="text to learn (default: from Python's help)")
    add("--steps", type=int, default=30, help="optimizer steps (default: %(default)s)")
    add("--output", type=Path, required=True, metavar="FOLDER", help="where to save the model")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.output.is_file():
        parser.error(f"--output must be a folder, but {args.output} is a file")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; use --device cpu")
    if "RANK" not in os.environ:
        parser.error("launch this with torchrun")
    return args


def main() -> None:
    args = parse_args()
    text = read_text(args.data)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < CONTEXT:
        sys.exit(f"error: {args.data} has {len(tokens)} tokens; training needs {CONTEXT}")
    windows = tokens.unfold(0, CONTEXT, 1)

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device, (ranks,))

    fsdp = importlib.import_module(IMPLS[args.impl])
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    for layers in [m for m in model.base_model.children() if isinstance(m, torch.nn.ModuleList)]:
        for layer in layers:
            fsdp.fully_shard(layer, mesh=mesh)
    fsdp.fully_shard(model, mesh=mesh)  # the embedding, and the head that is tied to it
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if rank == 0:
        print(f"{args.model} sharded by {model.unshard.__module__} on {device}, world size {ranks}")

    sampler = torch.Generator().manual_seed(0)  # all ranks draw one batch, and each takes its part
    torch.manual_seed(rank)  # for dropout
    for step in range(1, args.steps + 1):
        starts = torch.randint(len(windows), (ranks, BATCH), generator=sampler)
        batch = windows[starts[rank]].to(device)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step:3}/{args.steps}  loss {total.item() / ranks:.5f}", flush=True)

    fsdpc.export(model, args.output)  # on every rank; it takes FSDP2's shards too
    if rank == 0:
        tokenizer.save_pretrained(args.output)
        print(f"saved; load it with AutoModelForCausalLM.from_pretrained({str(args.output)!r})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
