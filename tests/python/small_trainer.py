"""Trains a small model, and prints its losses and its key. Each call of its function says so.

usage: small_trainer.py SEED DROPOUT
"""

import functools
import json
import re
import sys

import megaaot.torch
import torch
from torch import nn

torch.manual_seed(int(sys.argv[1]))
model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(float(sys.argv[2])), nn.Linear(32, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


@functools.cache
def weights():
    """The warm-up makes this table, so a process that hits has it only from the bundle."""
    return torch.arange(8.0).cos() + 2


def train(x):
    print("called", file=sys.stderr)
    optimizer.zero_grad()
    loss = ((model(x) - x) * weights()).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


step = megaaot.torch.step(train, name="small", state={"model": model, "optimizer": optimizer})
losses = [step(x).item() for x in torch.randn(6, 16, 8)]
recorders = [n for n in sys.modules if re.match(r"megaaot\..*\.(recording|tracing|dynamo)", n)]
print(json.dumps({"losses": losses, "key": step.key, "recorders": recorders}))
