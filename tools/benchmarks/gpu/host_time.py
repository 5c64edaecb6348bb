"""How a steady step's time on the host grows with the model: `host_time.py [LAYERS...]`.

The model is a narrow Llama from transformers under AdamW. The host's work depends on how many
modules and tensors there are, and not on their sizes, so 32 layers stand for the 8B model. The
launch itself is left out, which lets this run on the simulated GPU too. It prints a line of JSON
for each count of layers.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import megaaot.torch
from megaaot._native.library import library
from megaaot.torch._key import loops

# isort: split
import torch
import transformers

ROUNDS, CALLS = 41, 20
VOCABULARY = 64


def processor_us(call: Callable[[], object]) -> float:
    """Counts this thread's time on the processor, which other processes add little to."""
    times = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        for _ in range(CALLS):
            call()
        times.append(1e6 * (time.thread_time() - start) / CALLS)
    return round(statistics.median(times), 1)


def make(layers: int) -> tuple[Any, torch.Tensor]:
    """A step that has been recorded and launched, and its batch."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        use_cache=False,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kind: Any = transformers.LlamaForCausalLM
    model = kind(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train_step(ids: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = megaaot.torch.step(train_step, state={"model": model, "optimizer": optimizer})
    ids = torch.randint(VOCABULARY, (2, 8), device=device)
    for _ in range(3):
        step(ids)
    return step, ids


def measure(layers: int) -> dict[str, float]:
    step, ids = make(layers)
    with mock.patch.object(library(), "megaaot_launch_part", lambda *_: None):
        result = {
            "layers": layers,
            "tensors": len(step.tensors()),
            "step_us": processor_us(lambda: step(ids)),
            "guards_us": processor_us(step._finder.is_current),
        }
    step.close()
    return result


if __name__ == "__main__":
    if loops.native() is None:
        sys.exit("this megaaot lacks its compiled helpers; use a package, or Bazel's runfiles")
    for count in sys.argv[1:] or ("2", "12", "32"):
        print(json.dumps(measure(int(count))), flush=True)
