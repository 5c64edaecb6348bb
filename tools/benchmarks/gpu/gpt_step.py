"""gpt.py's step, taking its batch as arguments."""

from collections.abc import Callable
from typing import NamedTuple

import gpt
import torch


class Workload(NamedTuple):
    function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    state: dict[str, object]
    batch: tuple[torch.Tensor, torch.Tensor]


def make(size: str, mode: str | None) -> Workload:
    """`mode` is torch.compile's, or None for an eager model."""
    layers, heads, width, rows, length = gpt.SIZES[size]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = gpt.GPT(layers, heads, width, length)
        ids, targets = torch.randint(gpt.VOCAB, (2, rows, length)).unbind()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True, capturable=True)
    forward = torch.compile(model, mode=mode) if mode else model

    def train_step(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss: torch.Tensor = forward(ids, targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    return Workload(train_step, {"model": model, "optimizer": optimizer}, (ids, targets))
