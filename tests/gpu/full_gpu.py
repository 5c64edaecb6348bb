"""`full_gpu.py MODE` trains a model that takes 85% of the GPU, and prints the outcome as JSON.

Weights and optimizer state are over half of the GPU, and are there before the first wrapped step.
MODE is `plain`, `miss` or `hit`.
"""

import json
import sys
import time

import megaaot.torch

# isort: split
import torch
from torch import nn

WIDTH = 8192


def main(mode):
    free, total = torch.cuda.mem_get_info()
    # Beside its weights a layer has two moments, and an activation that gives way to its gradient.
    layers = int((0.86 * total - (total - free)) / (WIDTH * WIDTH * 4 * 4)) - 1
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))
        batches = torch.randn(4, WIDTH, WIDTH)
    for layer in model:
        nn.init.normal_(layer.weight, std=WIDTH**-0.5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    torch.set_float32_matmul_precision("high")

    def train_step(x):
        for layer in model:
            x = layer(x).tanh_()
        loss = x.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = [train_step(batches[0]).item()]
    step = train_step
    if mode != "plain":
        step = megaaot.torch.step(step, name="full", state={"model": model, "optimizer": optimizer})
    start = time.perf_counter()
    losses += [step(batch).item() for batch in batches[1:]]
    outcome = {
        "losses": losses,
        "weights": sum(p.sum().item() for p in model.parameters()),
        "state": 3 * sum(p.nbytes for p in model.parameters()) / total,
        "used": 1 - torch.cuda.mem_get_info()[0] / total,
        "seconds": time.perf_counter() - start,
    }
    print(json.dumps(outcome))


if __name__ == "__main__":
    main(sys.argv[1])
