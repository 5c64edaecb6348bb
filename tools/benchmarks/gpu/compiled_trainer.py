"""Times Hugging Face's Trainer with torch_compile=True, plain with warm caches and from recordings.

It gives the time from `train()` to the end of the first step, a steady step, and the GPU's memory.
Each run is a new process, and the two ways take turns. An uncounted run of each fills its caches.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TOP = Path(__file__).absolute().parents[3]
IS_SIMULATED = "simulated_gpu" in sys.modules
VOCABULARY, ROWS, STEPS, UNSTEADY = 8192, 8, 60, 20
SOONER = 10.0


def train(options: argparse.Namespace) -> dict[str, float]:
    """One run. Its rows have many lengths, which megaaot pads to one."""
    if options.way == "megaaot":
        import megaaot.transformers
    import torch
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            free, total = torch.cuda.mem_get_info()
            used.append(total - free)

    def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        labels = ids.masked_fill(ids == 0, -100)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 64,
        pad_token_id=0,
    )
    lengths = torch.randint(options.length * 3 // 4 + 1, options.length, (ROWS * STEPS,))
    arguments = transformers.TrainingArguments(
        f"{options.work}/out",
        per_device_train_batch_size=ROWS,
        max_steps=STEPS,
        bf16=True,
        torch_compile=True,
        torch_compile_backend="aot_eager" if IS_SIMULATED else "inductor",
        use_cpu=IS_SIMULATED,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(config),  # type: ignore[no-untyped-call]
        arguments,
        data_collator=collate,
        train_dataset=[torch.randint(1, VOCABULARY, (length,)) for length in lengths.tolist()],
        callbacks=[Clock()],
    )
    if options.way == "megaaot":
        megaaot.transformers.enable(trainer)
    torch.cuda.synchronize()
    times, used = [time.perf_counter()], [0]
    loss = trainer.train().training_loss
    steady = statistics.median(b - a for a, b in itertools.pairwise(times[UNSTEADY:]))
    return {"first": times[1] - times[0], "steady": steady, "memory": max(used), "loss": loss}


def run(way: str, work: str) -> dict[str, float]:
    env = {name: one for name, one in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env |= {"MEGAAOT_CACHE": f"{work}/cache", "TORCHINDUCTOR_CACHE_DIR": f"{work}/inductor"}
    env.setdefault("PYTHONPYCACHEPREFIX", f"{work}/bytecode")
    if not IS_SIMULATED:
        env["PYTHONPATH"] = str(TOP / "python")
        env.setdefault("MEGAAOT_LIBRARY", str(TOP / "aot/record/libmegaaot_aot.so"))
        env.setdefault("MEGAAOT_COMMAND", str(TOP / "tools/command/megaaot"))
    words = [sys.executable, __file__, *sys.argv[1:], f"--way={way}", f"--work={work}"]
    printed = subprocess.run(words, env=env, text=True, stdout=subprocess.PIPE, check=True).stdout
    found: dict[str, float] = json.loads(printed.splitlines()[-1])
    return found


def compare(work: str, runs: int) -> int:
    from targets import at_most, detail

    ways = ("plain", "megaaot")
    if not (warmed := Path(work, "warmed")).exists():
        for way in ways:
            run(way, work)
        warmed.touch()
    if not (rounds := [{way: run(way, work) for way in ways} for _ in range(runs)]):
        return 0
    plain, ours = (
        {name: statistics.median(one[way][name] for one in rounds) for name in rounds[0][way]}
        for way in ways
    )
    for way, found in zip(ways, (plain, ours), strict=True):
        detail(
            f"{way}: first step after {found['first']:.3f} s, then {1e3 * found['steady']:.2f} ms "
            f"each, in {found['memory'] / 2**30:.2f} GiB, with a mean loss of {found['loss']:.4f}"
        )
    first, steady = (ours[name] / plain[name] for name in ("first", "steady"))
    at_most("train() to the end of the first step, over plain", first, 1 / SOONER)
    at_most("a steady step, over plain", steady, 1.0)
    return int(first > 1 / SOONER or steady > 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 8, "width": 512, "length": 256, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=str(default))
    parser.add_argument("--work", help="keeps the compiles and the recordings for the next command")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        print(json.dumps(train(options)))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return compare(options.work or folder, options.runs)


if __name__ == "__main__":
    sys.exit(main())
