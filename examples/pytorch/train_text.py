"""Trains a small GPT on the bytes of a text file, with accumulation, clipping and a GradScaler.

    python train_text.py FILE [--checkpoint FILE]

The three lines that name megaaot are all that it adds. With MEGAAOT_DISABLE=1 it is plain PyTorch.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import megaaot.torch

# isort: split
import gpt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small GPT on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--checkpoint", type=Path, help="to save to, and to resume from")
    parser.add_argument("--precision", choices=PRECISIONS, default="bf16")
    numbers = {"layers": 4, "heads": 4, "width": 256, "sequence": 128, "dropout": 0.1}
    numbers |= {"steps": 100, "batch": 16, "accumulation": 4, "clip": 1.0, "loss-scale": 65536.0}
    numbers |= {"rate": 1e-3, "warm-up": 10, "evaluate-every": 25, "seed": 0}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=str(default))
    return parser.parse_args()


class Model(nn.Module):
    def __init__(self, flags: argparse.Namespace) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, flags.width)
        self.positions = nn.Embedding(flags.sequence, flags.width)
        self.blocks = nn.ModuleList(
            gpt.Block(flags.heads, flags.width) for _ in range(flags.layers)
        )
        self.dropout, self.norm = nn.Dropout(flags.dropout), nn.LayerNorm(flags.width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight
        for block in self.blocks:
            x = block(self.dropout(x))
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def learning_rate(flags: argparse.Namespace, step: int) -> float:
    if step < flags.warm_up:
        return float(flags.rate * (step + 1) / flags.warm_up)
    progress = (step - flags.warm_up) / (flags.steps - flags.warm_up)
    return float(flags.rate * (0.55 + 0.45 * math.cos(math.pi * progress)))


def read_text(flags: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Every window of the first nine tenths, to train on, and of the rest."""
    data = bytearray(flags.text.read_bytes())
    cut = len(data) * 9 // 10
    if len(data) - cut <= flags.sequence:
        raise SystemExit(
            f"{flags.text} is too short; give it over {10 * flags.sequence + 10} bytes"
        )
    text = torch.frombuffer(data, dtype=torch.uint8)
    return text[:cut].unfold(0, flags.sequence + 1, 1), text[cut:].unfold(0, flags.sequence + 1, 1)


def draw(windows: Tensor, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    rows = windows[torch.randint(len(windows), (count,), generator=generator)].to(DEVICE).long()
    return rows[:, :-1], rows[:, 1:]


flags = parse_flags()
torch.manual_seed(flags.seed)
model = Model(flags).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
scaler = torch.GradScaler(DEVICE, flags.loss_scale, enabled=flags.precision == "fp16")
saved_parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}


def loss_of(ids: Tensor, targets: Tensor) -> Tensor:
    with torch.autocast(DEVICE, PRECISIONS[flags.precision], enabled=flags.precision != "fp32"):
        loss: Tensor = model(ids, targets)
    return loss


@megaaot.torch.step
def train_step(batches: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    optimizer.zero_grad()
    total = torch.zeros((), device=DEVICE)
    for ids, targets in batches:
        loss = loss_of(ids, targets) / len(batches)
        scaler.scale(loss).backward()
        total += loss.detach()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), flags.clip)
    scaler.step(optimizer)
    scaler.update()
    return total, norm


@megaaot.torch.step
@torch.no_grad()
def evaluate(ids: Tensor, targets: Tensor) -> Tensor:
    return loss_of(ids, targets)


def save(step: int) -> None:
    saved = {name: part.state_dict() for name, part in saved_parts.items()}
    saved |= {"step": step, "cpu": torch.get_rng_state(), "gpu": torch.cuda.get_rng_state()}
    partial = Path(f"{flags.checkpoint}.partial")
    torch.save(saved, partial)
    partial.replace(flags.checkpoint)


def resume() -> int:
    if not flags.checkpoint or not flags.checkpoint.exists():
        return 0
    saved = torch.load(flags.checkpoint, map_location="cpu")
    for name, part in saved_parts.items():
        part.load_state_dict(saved[name])
    torch.set_rng_state(saved["cpu"])
    torch.cuda.set_rng_state(saved["gpu"])
    return int(saved["step"])


training, held_out = read_text(flags)
for step in range(resume(), flags.steps):
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(flags, step)
    loss, norm = train_step([draw(training, flags.batch, None) for _ in range(flags.accumulation)])
    print(f"step {step + 1}: loss {loss:.6f}, gradient norm {norm:.4f}", flush=True)
    if (step + 1) % flags.evaluate_every == 0 or step + 1 == flags.steps:
        model.eval()
        loss = evaluate(*draw(held_out, flags.batch, torch.Generator().manual_seed(0)))
        model.train()
        print(f"held out: loss {loss:.6f}", flush=True)
        if flags.checkpoint:
            save(step + 1)
