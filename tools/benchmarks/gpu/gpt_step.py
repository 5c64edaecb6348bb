"""gpt.py's step, taking its batch as arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gpt
import torch

# Given a module or a function, it returns what is to be called in its place.
Compiler = Callable[[Any], Any]


class Workload(NamedTuple):
    function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    state: dict[str, object]
    batch: tuple[torch.Tensor, torch.Tensor]


def make(size: str, compiler: Compiler | None) -> Workload:
    layers, heads, width, rows, length = gpt.SIZES[size]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = gpt.GPT(layers, heads, width, length)
        ids, targets = torch.randint(gpt.VOCAB, (2, rows, length)).unbind()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True, capturable=True)
    forward = compiler(model) if compiler else model

    def train_step(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss: torch.Tensor = forward(ids, targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    return Workload(train_step, {"model": model, "optimizer": optimizer}, (ids, targets))
