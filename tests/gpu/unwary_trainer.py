"""A rank for dead_peer.py, which describes what it reads and prints. It trains a data-parallel
step, and reads the results through PyTorch alone."""

import os
import sys

import megaaot.torch
import torch
import torch.distributed as dist
from torch import nn

WIDTH = 512


def say(*words):
    print(" ".join(map(str, words)).partition("\n")[0], flush=True)


def make_step(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def train_step(x):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    state = {"model": model, "optimizer": optimizer}
    return model, megaaot.torch.step(train_step, name="unwary", state=state, data_parallel=True)


def attempt(name, read):
    try:
        say(name, read())
    except RuntimeError as error:
        say("error", f"{name}: {type(error).__name__}: {error}")
        return False
    return True


def save(tensors, path):
    """Returns a figure that tells one step's weights from another's, from the file."""
    torch.save(tensors, path)
    return sum(one.double().sum().item() for one in torch.load(path, map_location="cpu").values())


def report(model, loss, path):
    """Tries every way of reading, whatever became of the others. Returns whether all worked."""
    reads = {
        "loss": loss.item,
        "weights": lambda: save({n: p.detach() for n, p in model.named_parameters()}, path),
        "state_dict": lambda: save(model.state_dict(), path),
        "synchronized": lambda: torch.cuda.synchronize() or 1,
    }
    results = [attempt(name, read) for name, read in reads.items()]
    return all(results)


def main(device):
    """With one rank it only records. Returns the exit code."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size > 1:
        backend, store = "nccl" if device == "cuda" else "gloo", os.path.abspath("store")
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    model, step = make_step(device)
    # The ranks' batches differ, so a gradient that lacks one's share is far from right.
    batch = (torch.randn(16, 8, generator=torch.Generator().manual_seed(rank)) + rank).to(device)
    step.prepare(batch)
    if size == 1:
        for _ in range(2):
            step(batch)
        return 0
    say("ready")
    while os.read(sys.stdin.fileno(), 1):
        try:
            loss = step(batch)
        except megaaot.MachineError as error:
            loss = None
            say("error", f"launch: {error}")
        say("launched")
        if loss is None or not report(model, loss, f"weights{rank}.pt"):
            try:
                step(batch)
            except megaaot.MachineError as error:
                say("cause", error)
            say("ready")
            return 1
        say("ready")
    return 0
