"""Trains a small GPT on the bytes of a text file, in plain PyTorch.

    python train_text.py FILE [--checkpoint FILE]

train_text_megaaot.py is the same trainer with its steps recorded.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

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


class Trainer:
    def __init__(self, flags: argparse.Namespace) -> None:
        torch.manual_seed(flags.seed)
        self.flags = flags
        self.model = Model(flags).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95))
        self.scaler = torch.GradScaler(
            init_scale=flags.loss_scale, enabled=flags.precision == "fp16"
        )

    def state(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        dtype = PRECISIONS[self.flags.precision]
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            loss: Tensor = self.model(ids, targets)
        return loss

    def accumulate(self, ids: Tensor, targets: Tensor, share: Tensor) -> Tensor:
        loss = self.loss(ids, targets) * share
        self.scaler.scale(loss).backward()
        return loss.detach()

    def update(self) -> Tensor:
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.flags.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def evaluate(self, ids: Tensor, targets: Tensor) -> Tensor:
        return self.loss(ids, targets)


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
    rows = windows[torch.randint(len(windows), (count,), generator=generator)].cuda().long()
    return rows[:, :-1], rows[:, 1:]


def save(trainer: Trainer, step: int) -> None:
    saved = {name: part.state_dict() for name, part in trainer.state().items()}
    saved |= {"step": step, "cpu": torch.get_rng_state(), "gpu": torch.cuda.get_rng_state()}
    partial = Path(f"{trainer.flags.checkpoint}.partial")
    torch.save(saved, partial)
    partial.replace(trainer.flags.checkpoint)


def resume(trainer: Trainer) -> int:
    if not trainer.flags.checkpoint or not trainer.flags.checkpoint.exists():
        return 0
    saved = torch.load(trainer.flags.checkpoint, map_location="cpu")
    for name, part in trainer.state().items():
        part.load_state_dict(saved[name])
    torch.set_rng_state(saved["cpu"])
    torch.cuda.set_rng_state(saved["gpu"])
    return int(saved["step"])


def train(
    trainer: Trainer,
    accumulate: Callable[[Tensor, Tensor, Tensor], Tensor],
    update: Callable[[], Tensor],
    evaluate: Callable[[Tensor, Tensor], Tensor],
) -> None:
    flags = trainer.flags
    training, held_out = read_text(flags)
    share = torch.tensor(1 / flags.accumulation, device="cuda")
    for step in range(resume(trainer), flags.steps):
        for group in trainer.optimizer.param_groups:
            group["lr"] = learning_rate(flags, step)
        batches = (draw(training, flags.batch, None) for _ in range(flags.accumulation))
        loss = sum(accumulate(ids, targets, share) for ids, targets in batches)
        print(f"step {step + 1}: loss {loss:.6f}, gradient norm {update():.4f}", flush=True)
        if (step + 1) % flags.evaluate_every == 0 or step + 1 == flags.steps:
            trainer.model.eval()
            loss = evaluate(*draw(held_out, flags.batch, torch.Generator().manual_seed(0)))
            trainer.model.train()
            print(f"held out: loss {loss:.6f}", flush=True)
            if flags.checkpoint:
                save(trainer, step + 1)


if __name__ == "__main__":
    plain = Trainer(parse_flags())
    train(plain, plain.accumulate, plain.update, plain.evaluate)
