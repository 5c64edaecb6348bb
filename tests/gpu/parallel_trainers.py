"""`parallel_trainers.py CASE...`, by itself or under torchrun with all ranks on one GPU.

Each case asserts for itself, and prints a line that starts with its name.
"""

import contextlib
import copy
import os
import sys
import time

from ranks import rank_env

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if SIZE > 1:
    os.environ.update(rank_env(RANK, SIZE))
# Only rank 0's node has what was recorded.
os.environ["MEGAAOT_CACHE"] += str(RANK)

import megaaot.torch

# isort: split
import gpt
import pytest
import torch
import torch.distributed as dist
from torch import nn

DEVICE = "cuda"


def report(case, text):
    print(f"{case} on rank {RANK} of {SIZE}: {text}\n", end="", flush=True)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def assert_same_on_all_ranks(model):
    own = flat(model.parameters())
    first = own.clone()
    if SIZE > 1:
        dist.broadcast(first, 0)
    assert torch.equal(own, first)


def small_gpt():
    """Against one rank at the combined batch."""
    layers, heads, width, batch, seq = gpt.SIZES["small"]

    def make(seed):
        torch.manual_seed(seed)
        model = gpt.GPT(layers, heads, width, seq).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, eps=1e-6, fused=True)

        def train_step(ids, targets):
            optimizer.zero_grad()
            model(ids, targets).backward()
            optimizer.step()

        return train_step, {"model": model, "optimizer": optimizer}

    (whole, alone), (function, state) = make(0), make(RANK)
    start = flat(alone["model"].parameters())
    step = megaaot.torch.step(function, name="gpt", state=state, data_parallel=True)
    torch.manual_seed(1)
    for ids, targets in torch.randint(gpt.VOCAB, (20, 2, SIZE * batch, seq)).to(DEVICE):
        step(ids.chunk(SIZE)[RANK], targets.chunk(SIZE)[RANK])
        whole(ids, targets)
    assert_same_on_all_ranks(state["model"])
    ours, expected = flat(state["model"].parameters()), flat(alone["model"].parameters())
    gap = ((ours - expected).norm() / (expected - start).norm()).item()
    report("small_gpt", f"gap {gap:.2g} of the distance trained")
    assert gap < 1e-3


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 1)
        )
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return (self.layers(x) - x[:, :1]).square().mean()


def make_normed(as_ddp=False):
    torch.manual_seed(RANK)
    model = Normed().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    forward = model
    if as_ddp:
        forward = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def accumulate(x):
        forward(x).backward()

    def update():
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    if as_ddp:
        return model, accumulate, update, forward.no_sync
    state = {"model": model, "optimizer": optimizer}
    first = megaaot.torch.step(accumulate, name="accumulate", state=state, data_parallel=True)
    return (
        model,
        first,
        megaaot.torch.step(update, name="update", state=state, data_parallel=True),
        first.no_sync,
    )


def like_ddp():
    """Accumulation, clipping that always cuts, BatchNorm and an unused parameter."""
    outcomes = []
    for as_ddp in (False, True)[: min(SIZE, 2)]:
        model, accumulate, update, no_sync = make_normed(as_ddp)
        norms = []
        for index in range(20):
            count = 1 + index % 3 * (SIZE > 1)
            for left in reversed(range(count)):
                with no_sync() if left else contextlib.nullcontext():
                    accumulate(torch.randn(16, 8).to(DEVICE) + RANK)
            norms.append(update().item())
        assert_same_on_all_ranks(model)
        assert min(norms) > 0.1
        outcomes.append((norms, copy.deepcopy(model.state_dict())))
    torch.testing.assert_close(outcomes[0], outcomes[-1], rtol=1e-4, atol=1e-5)
    gap = (flat(outcomes[0][1].values()) - flat(outcomes[-1][1].values())).abs().max()
    report("like_ddp", f"gap {gap:.2g} at most")


def shapes():
    """Ranks can run different shapes once all have prepared them."""
    model, accumulate, update, _ = make_normed()
    for rows in (16, 6):
        accumulate.prepare(torch.randn(rows, 8).to(DEVICE))
    for index in range(4):
        accumulate(torch.randn(6 if index % 2 == RANK else 16, 8).to(DEVICE))
        update()
    assert_same_on_all_ranks(model)
    report("shapes", "identical")


def two_heads():
    """One head has a gradient only under no_sync."""
    torch.manual_seed(RANK)
    model = nn.ModuleList(nn.Linear(8, 1) for _ in range(2)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"state": {"model": model, "optimizer": optimizer}, "data_parallel": True}

    def last(x):
        model[1](x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    first = megaaot.torch.step(lambda x: model[0](x).sum().backward(), name="first", **options)
    last = megaaot.torch.step(last, name="last", **options)
    start = model[0].bias.item()
    with first.no_sync():
        first(torch.randn(2, 8).to(DEVICE))
    last(torch.randn(2, 8).to(DEVICE))
    assert_same_on_all_ranks(model)
    assert model[0].bias.item() == pytest.approx(start - 0.2)
    report("two_heads", "identical")


def refusals():
    model = nn.Linear(2, 2).to(DEVICE)

    def summing(x):
        y = model(x).detach()
        dist.all_reduce(y)
        return y

    step = megaaot.torch.step(summing, name="sum", state={"model": model}, data_parallel=True)
    with pytest.raises(megaaot.Error, match=r"data_parallel=True can't call torch\.distributed"):
        step(torch.randn(2, 2).to(DEVICE))
    state = {"model": model}
    local = megaaot.torch.step(lambda x: model(x).sum().backward(), name="local", state=state)
    apply = megaaot.torch.step(
        lambda: model.bias.grad.sum(), name="apply", state=state, data_parallel=True
    )
    local(torch.randn(2, 2).to(DEVICE))
    with pytest.raises(megaaot.UsageError, match="from a step that isn't data-parallel"):
        apply()
    report("refusals", "raised")


def hidden():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(3))).to(DEVICE)
    forward = torch.compile(model, backend="aot_eager")
    step = megaaot.torch.step(
        lambda x: forward(x).sum().backward(), name="hidden", state={"m": model}, data_parallel=True
    )
    with pytest.warns(UserWarning, match="compile each block instead"):
        step(torch.randn(2, 2048).to(DEVICE))
    report("hidden", "warned")


def break_up(case, disturb):
    model, accumulate, update, _ = make_normed()
    batch = torch.randn(16, 8).to(DEVICE)
    accumulate(batch)
    update().item()
    start = time.monotonic()
    # The very step fails: in megaaot if it knows by then, and otherwise in PyTorch's read.
    with pytest.raises(RuntimeError):
        accumulate(disturb(batch) if RANK == 1 else batch)
        update().item()
    with pytest.raises(megaaot.MachineError) as raised:
        model.state_dict()
    report(case, f"raised after {time.monotonic() - start:.1f} s: {raised.value}")
    os._exit(0)  # PyTorch's process group can't be shut down in a context that has failed


def lone_shape():
    break_up("lone_shape", lambda batch: batch[:5])


def dead_peer():
    break_up("dead_peer", lambda _: os._exit(0))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
