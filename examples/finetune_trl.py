"""Load a chat model, tune it with TRL and export it, with no rank ever holding it whole.

    torchrun --standalone --nproc-per-node 2 examples/finetune_trl.py --output tuned
    python examples/finetune_trl.py --compare 2 --output tuned

Needs Linux and `pip install trl`. `--impl torch` runs on PyTorch's FSDP2 and saves with
`save_pretrained`. `--compare` launches both in turn, and prints each rank's peak memory in each.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import

import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from trl import SFTConfig, SFTTrainer

import fsdpc

IMPLS = {"fsdpc": "fsdpc", "torch": "FSDP2"}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {
    "What is a shard?": "A shard is the slice of a weight that one rank keeps.",
    "What is a rank?": "A rank is one of the processes that train a model together.",
    "What is a unit?": "A unit is a group of weights that are gathered together.",
    "Who holds the whole model?": "Nobody. Each rank gathers one unit at a time.",
}


def read_chats(path: Path | None) -> Dataset:
    try:
        answers = json.loads(path.read_bytes()) if path else ANSWERS
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"error: {path} is not JSON: {error}")
    if not isinstance(answers, dict) or {type(answer) for answer in answers.values()} != {str}:
        sys.exit(f'error: {path} must look like {{"a question": "its answer", ...}}')
    prompts = [[{"role": "user", "content": question}] for question in answers]
    completions = [[{"role": "assistant", "content": answer}] for answer in answers.values()]
    return Dataset.from_dict({"prompt": prompts, "completion": completions})


def peak_mib(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() >> 20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def reset_peak(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def finetune(args: argparse.Namespace) -> None:
    chats = read_chats(args.data)
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    config = SFTConfig(
        str(args.output),
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",  # each of Trainer's checkpoints gathers the whole model on rank 0
        report_to="none",
        disable_tqdm=True,
        use_cpu=device == "cpu",
        bf16=device == "cuda",  # most CPUs only emulate it
    )
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    reset_peak(device)
    idle, peaks = peak_mib(device), {}

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        reset_peak(device)
        yield
        peaks[name] = peak_mib(device) - idle

    if args.impl == "fsdpc":
        fsdpc.patch_torch()
    with phase("load"):  # each rank reads only its own rows, as fp32 masters
        model = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32, distributed_config=DistributedConfig(fsdp_size=ranks)
        )
    if rank == 0:
        size = sum(p.nbytes for p in model.parameters()) >> 20
        print(f"{args.model} ({size} MiB) sharded by {model.unshard.__module__} on {device}")

    with phase("tune"):
        trainer = SFTTrainer(model, config, train_dataset=chats, processing_class=tokenizer)
        trainer.train()
    trainer.optimizer.state.clear()  # AdamW's moments are twice the size of the shards

    with phase("export"):
        if args.impl == "fsdpc":
            fsdpc.export(model, args.output)
        else:
            model.save_pretrained(args.output)
    everyone: list[dict[str, int]] = [{}] * ranks
    dist.all_gather_object(everyone, peaks)
    if rank == 0:
        tokenizer.save_pretrained(args.output)
        if args.compare:
            args.output.with_suffix(".json").write_text(json.dumps(everyone))
        print_peaks({args.impl: everyone})
        print(f"saved; load it with AutoModelForCausalLM.from_pretrained({str(args.output)!r})")
    dist.destroy_process_group()


def print_peaks(by_impl: dict[str, list[dict[str, int]]]) -> None:
    runs = list(by_impl.values())
    print("peak MiB      " + "".join(f"{IMPLS[impl]:>7}" for impl in by_impl))
    for name in runs[0][0]:
        for rank, peaks in enumerate(zip(*runs, strict=True)):
            print(f"{name:7}rank {rank:<2}" + "".join(f"{each[name]:7}" for each in peaks))


def compare(args: argparse.Namespace) -> None:
    """Each in processes of its own, so that neither inherits the other's memory."""
    folders = {impl: args.output / impl for impl in IMPLS}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    for impl, folder in folders.items():
        script = [__file__, *sys.argv[1:], f"--impl={impl}", f"--output={folder}"]
        if code := subprocess.call([*torchrun, f"--nproc-per-node={args.compare}", *script]):
            sys.exit(code)
    print_peaks({impl: json.loads((args.output / f"{impl}.json").read_text()) for impl in IMPLS})


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--impl", choices=IMPLS, default="fsdpc", help="whose fully_shard (default: fsdpc)")
    add("--compare", type=int, metavar="RANKS", help="launch both on this many ranks")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if available, else cpu")
    add("--model", default=MODEL, help="name or folder (default: %(default)s)")
    add("--data", type=Path, metavar="FILE", help="a JSON object of questions and their answers")
    add("--steps", type=int, default=8, help="optimizer steps (default: %(default)s)")
    add("--output", type=Path, required=True, metavar="FOLDER", help="where to save the model")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.output.is_file():
        parser.error(f"--output must be a folder, but {args.output} is a file")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; use --device cpu")
    if int(os.environ.get("WORLD_SIZE", args.compare or 0)) < 2:
        parser.error("launch this with torchrun or --compare, on at least 2 ranks")
    return args


if __name__ == "__main__":
    (finetune if "RANK" in os.environ else compare)(parse_args())
