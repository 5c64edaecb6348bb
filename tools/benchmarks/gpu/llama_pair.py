"""Two trainers of an eager Llama from transformers, one plain and one recorded, that take turns.

Each has a process of its own, so neither warms the other's caches, and the plain one runs with no
CUPTI. Taking turns evens out a machine whose speed drifts. The recorded one's cache starts empty.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# The trainers are forked, so the imports must leave the driver alone.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM

TOP = Path(__file__).absolute().parents[3]
# On the simulated GPU, every tensor is the CPU's.
DEVICE = "cpu" if "simulated_gpu" in sys.modules else "cuda"

Batch = dict[str, torch.Tensor]


class Lap(NamedTuple):
    seconds: float
    losses: list[float]
    plain_calls: int


def make_step(sizes: dict[str, Any]) -> tuple[Callable[[Batch], torch.Tensor], dict[str, object]]:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = LlamaConfig(**sizes, use_cache=False)
        model = LlamaForCausalLM(config)  # type: ignore[no-untyped-call]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def train_step(batch: Batch) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss: torch.Tensor = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train_step, {"model": model, "optimizer": optimizer}


def make_batch(rows: int, length: int, vocabulary: int, is_padded: bool) -> Batch:
    """The same for the same sizes. If it is padded, its last row is half as long as the others."""
    ids = torch.arange(rows * length, device=DEVICE).view(rows, length).square() % (vocabulary - 1)
    if not is_padded:
        return {"input_ids": ids, "labels": ids.clone()}
    mask = torch.ones_like(ids)
    mask[-1, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


class _Trainer:
    """The one trainer of a forked process."""

    step: Callable[[Batch], torch.Tensor]
    make_batch: Callable[[int], Batch]


def _start(sizes: dict[str, Any], rows: int, is_padded: bool, folder: Path | None) -> None:
    """`folder` is for the cache and the events. Without it, the trainer is plain."""
    if folder:
        sys.path.append(str(TOP / "python"))
        os.environ.setdefault("MEGAAOT_LIBRARY", str(TOP / "aot/record/libmegaaot_aot.so"))
        os.environ.setdefault("MEGAAOT_COMMAND", str(TOP / "tools/command/megaaot"))
        os.environ.update(MEGAAOT_CACHE=f"{folder}/cache", MEGAAOT_EVENTS=f"{folder}/events")
        for name in ("MEGAAOT_SHARED", "MEGAAOT_ON_MISS", "MEGAAOT_DISABLE"):
            os.environ.pop(name, None)
        import megaaot.torch
    _Trainer.make_batch = lambda length: make_batch(rows, length, sizes["vocab_size"], is_padded)
    # Another model starts CUDA's libraries. Otherwise a recording would hide that cost on one side.
    make_step(sizes)[0](_Trainer.make_batch(8)).item()
    _Trainer.step, state = make_step(sizes)
    if folder:
        _Trainer.step = megaaot.torch.step(_Trainer.step, name="llama", state=state)


def _run_laps(laps: list[list[int]]) -> list[Lap]:
    results = []
    for lengths in laps:
        batches, losses, plain_calls = list(map(_Trainer.make_batch, lengths)), [], 0
        torch.cuda.synchronize()
        start = time.perf_counter()
        for batch in batches:
            losses.append(_Trainer.step(batch))
            plain_calls += getattr(_Trainer.step, "key", None) is None
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        results.append(Lap(seconds, [one.item() for one in losses], plain_calls))
    return results


def _describe_machine() -> str:
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "simulated GPU"
    return f"{card}, PyTorch {torch.__version__}, transformers {transformers.__version__}"


class Pair(NamedTuple):
    plain: ProcessPoolExecutor
    recorded: ProcessPoolExecutor
    folder: Path

    def take_turns(self, laps: list[list[int]]) -> tuple[list[Lap], list[Lap]]:
        """Runs the laps plainly, then recorded. A lap is the lengths of its batches, and waits
        for the GPU only at its end."""
        plain = self.plain.submit(_run_laps, laps).result()
        return plain, self.recorded.submit(_run_laps, laps).result()

    def events(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / "events").read_text().splitlines()]


@contextlib.contextmanager
def open_pair(sizes: dict[str, Any], rows: int, is_padded: bool) -> Iterator[Pair]:
    """Starts both trainers, and prints what they run on."""
    fork = multiprocessing.get_context("fork")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, fork) as plain,
        ProcessPoolExecutor(1, fork) as recorded,
    ):
        starts = [
            side.submit(_start, sizes, rows, is_padded, given)
            for side, given in ((plain, None), (recorded, Path(folder)))
        ]
        for start in starts:
            start.result()
        print(plain.submit(_describe_machine).result(), flush=True)
        yield Pair(plain, recorded, Path(folder))


def loss_gap(plain: list[Lap], recorded: list[Lap]) -> float:
    """The widest relative difference between the two trainers' losses."""
    ours, theirs = (
        torch.tensor([loss for lap in laps for loss in lap.losses]) for laps in (recorded, plain)
    )
    return ((ours - theirs) / theirs).abs().max().item()
