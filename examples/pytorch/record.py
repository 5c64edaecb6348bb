"""Records gpt.py's step, and saves what train.c needs to train it with no Python.

megaaot record -- python record.py DIR
"""

import sys
from pathlib import Path

import megaaot.torch

# isort: split
import gpt
import torch


def main() -> None:
    layers, heads, width, batch, seq = gpt.SIZES["small"]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = gpt.GPT(layers, heads, width, seq)
        ids, targets = torch.randint(gpt.VOCAB, (2, batch, seq)).unbind()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def train_step(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss: torch.Tensor = model(ids, targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = megaaot.torch.step(
        train_step, name="gpt", state={"model": model, "optimizer": optimizer}
    )

    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for name, tensor in (step.tensors() | {"ids": ids, "targets": targets}).items():
        tensor.cpu().numpy().tofile(folder / name)
    for index in range(10):
        print(f"step {index}: loss {step(ids, targets).item():.5f}")


if __name__ == "__main__":
    main()
