"""Train a small vision-language model on batches of which only some have images.

    torchrun --standalone --nproc-per-node 2 examples/train_vlm.py

A rank whose batch is only text does not call the vision tower, whatever the other ranks do. The
held-out images do not divide evenly among the ranks, and `fsdpc.join` lets each count once.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import fsdpc

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
SHAPES = {
    "square": ("#####", "#####", "#####", "#####", "#####"),
    "ring": (".###.", "#...#", "#...#", "#...#", ".###."),
    "cross": ("..#..", "..#..", "#####", "..#..", "..#.."),
}
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
WORDS = ("a", *COLOURS, *SHAPES, "top", "bottom", "left", "right", *NUMBERS)

SIZE, PATCH = 16, 8  # pixels; a shape lies somewhere in one patch
PATCHES = (SIZE // PATCH) ** 2
LENGTH = 5  # words in a sentence, such as "a red ring top left" or "two three four five six"
HEAD_WIDTH = 16
BATCH = 32  # sentences per rank and step
HELD_OUT = 200  # seven batches, the last one short
PEAK_LR = 2e-3

Batch = tuple[Tensor, Tensor | None]  # sentences, and the images that they describe


class Block(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each is batch x heads x time x channels
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class VisionTower(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, PATCH, stride=PATCH)
        self.position = nn.Parameter(0.3 * torch.randn(PATCHES, width))
        self.blocks = nn.Sequential(*(Block(width, causal=False) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.blocks(self.patches(images).flatten(2).mT + self.position))


class VLM(nn.Module):
    def __init__(self, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tower = VisionTower(width, layers)
        self.projector = nn.Linear(width, width, bias=False)
        self.embedding = nn.Embedding(len(WORDS), width)
        self.blocks = nn.Sequential(*(Block(width, causal=True) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(WORDS), bias=False)

    def forward(self, words: Tensor, images: Tensor | None) -> Tensor:
        """Return the logits of the word after each word."""
        x = self.embedding(words)
        if images is not None:
            x = torch.cat([self.projector(self.tower(images)), x], dim=1)
        return self.head(self.norm(self.blocks(x)[:, -words.size(1) :])).float()

    def units(self) -> list[nn.Module]:
        """The modules to shard, each before the one that holds it."""
        return [*self.tower.blocks, self.tower, self.projector, *self.blocks, self]


def captioned_images(count: int) -> tuple[Tensor, Tensor]:
    """Captions, and noisy images of one shape each."""
    captions, images = [], 0.1 * torch.randn(count, 3, SIZE, SIZE)
    for image in images:
        colour, shape = (list(names)[torch.randint(len(names), ())] for names in (COLOURS, SHAPES))
        row, column = torch.randint(2, (2,)).tolist()
        mask = torch.tensor([[pixel == "#" for pixel in line] for line in SHAPES[shape]])
        y, x = (PATCH * half + int(torch.randint(1, 3, ())) for half in (row, column))
        image[:, y : y + 5, x : x + 5] += torch.tensor(COLOURS[colour])[:, None, None] * mask
        caption = "a", colour, shape, ("top", "bottom")[row], ("left", "right")[column]
        captions.append([WORDS.index(word) for word in caption])
    return torch.tensor(captions), images


def draw_batch(with_images: bool, device: str) -> Batch:
    """Captioned images, or sentences that count upwards."""
    if with_images:
        captions, images = captioned_images(BATCH)
        return captions.to(device), images.to(device)
    numbers = (torch.randint(len(NUMBERS), (BATCH, 1)) + torch.arange(LENGTH)) % len(NUMBERS)
    return (WORDS.index("zero") + numbers).to(device), None


def next_word_loss(logits: Tensor, words: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), words[:, 1:].flatten())


def log(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(model: nn.Module, steps: int, device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_LR, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    torch.manual_seed(1 + rank)  # each rank draws its own batches
    losses, image_batches = [], torch.zeros(ranks, dtype=torch.long)
    for step in range(1, steps + 1):
        words, images = draw_batch(bool(torch.rand(()) < 0.5), device)
        loss = next_word_loss(model(words, images), words)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        image_batches[rank] += images is not None
        losses.append(loss.detach())
        if step in (1, steps) or step % 25 == 0:
            dist.all_reduce(total := torch.stack(losses).mean())
            log(f"step {step:4}/{steps}  loss {total.item() / ranks:.4f}")
            losses = []
    dist.all_reduce(image_batches := image_batches.to(device))
    log(f"\nbatches with images, by rank: {image_batches.tolist()}")


def describe(model: nn.Module, images: Tensor) -> Tensor:
    """Write each image's caption, word by word."""
    words = torch.full((len(images), 1), WORDS.index("a"), device=images.device)
    while words.size(1) < LENGTH:
        words = torch.cat([words, model(words, images)[:, -1:].argmax(-1)], dim=1)
    return words


def evaluate(model: nn.Module, captions: Tensor, images: Tensor) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    batches = list(zip(captions.split(BATCH), images.split(BATCH), strict=True))
    seen, right = counts = captions.new_zeros(2, ranks)
    model.eval()
    with fsdpc.join(model), torch.no_grad():
        for wanted, shown in batches[rank::ranks]:
            seen[rank] += len(shown)
            right[rank] += (describe(model, shown) == wanted).all(dim=1).sum()
    dist.all_reduce(counts)  # after the block, where the ranks are together again
    log(f"held-out images, by rank: {seen.tolist()}")
    log(f"captions right in every word: {right.sum()} of {seen.sum()}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), help="default: cuda if each rank can have a GPU")
    add("--steps", type=int, default=300, help="optimizer steps (default: %(default)s)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if "RANK" not in os.environ:
        parser.error("launch this with torchrun")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    ranks = int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    if args.device == "cuda" and gpus < ranks:
        parser.error(f"each rank needs a GPU, but torch finds {gpus} for {ranks}; use --device cpu")
    args.device = args.device or ("cuda" if gpus >= ranks else "cpu")
    return args


def main() -> None:
    args = parse_args()
    device, dtype = args.device, torch.float32
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if torch.cuda.is_bf16_supported(including_emulation=False):
            dtype = torch.bfloat16
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)  # all ranks draw one model and one held-out set
    model = VLM()
    captions, images = captioned_images(HELD_OUT)
    policy = fsdpc.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for unit in model.units():
        fsdpc.fully_shard(unit, mesh=mesh, mp_policy=policy)

    size = sum(param.numel() for param in model.parameters())
    log(f"{size:,} parameters on {device}, world size {mesh.size()}, computing in {dtype}\n")
    train(model, args.steps, device)
    evaluate(model, captions.to(device), images.to(device))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
