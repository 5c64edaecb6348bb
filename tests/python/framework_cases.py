"""Whole scripts for Trainer and Lightning, and the examples, in processes of their own.

The cases run on a GPU and on the simulated one. Each needs the fixture `jobs`.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).absolute().parent
EXAMPLES = FOLDER.parents[1] / "examples/pytorch"
HAS_GPU = torch.cuda.is_available()
CLOSE = {"rtol": 2e-3, "atol": 1e-4}
# With torch_compile, Trainer would turn TF32 on, which rounds to 1 part in 1,000.
COMPILED = {"torch_compile": True}
COMPILED |= {"tf32": False} if HAS_GPU else {"torch_compile_backend": "aot_eager"}
# Runs a script, and fails if that calls torch.compile.
NOT_COMPILING = """
import runpy, sys, torch
torch.compile = lambda model=None, **_: sys.exit("it compiles")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def exit_codes(processes):
    """Waits until all have ended, one has failed, or the time is up. Any that still run are then
    aborted, so that Python prints their stacks."""
    deadline = time.monotonic() + 900
    while time.monotonic() < deadline:
        codes = [one.poll() for one in processes]
        if any(codes) or None not in codes:
            break
        time.sleep(0.05)
    for one in processes:
        one.send_signal(signal.SIGABRT)
    return [one.wait() for one in processes]


class Jobs:
    """Each run has a new directory, and another seed for Python's hashes."""

    def __init__(self, directory, command, variables, rank_variables):
        self.directory, self.command, self.rank_variables = directory, command, rank_variables
        self.variables = os.environ | variables | {"MEGAAOT_CACHE": str(directory / "cache")}
        self.variables |= {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
        self.variables.setdefault("PYTHONPYCACHEPREFIX", str(directory.parent))
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self.seeds = itertools.count(1)

    def run(self, name, *words, ranks=1, is_recording=False, options=(), **variables):
        """Runs in the directory `name`, and returns what the first rank printed. `options` are for
        `megaaot record`."""
        folder, seed = self.directory / name, str(next(self.seeds))
        folder.mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        logs = [folder / f"rank{rank}.log" for rank in range(ranks)]
        with contextlib.ExitStack() as undo:
            processes = []
            for rank, log in enumerate(logs):
                env = self.variables | {"PYTHONHASHSEED": seed} | variables
                if ranks > 1:
                    env |= meeting | self.rank_variables(rank, ranks) | {"NODE_RANK": str(rank)}
                record = [
                    self.command,
                    "record",
                    f"--lock=rank{rank}.lock",
                    *options,
                    "--",
                ] * is_recording
                output = undo.enter_context(log.open("w"))
                command = [*record, sys.executable, *map(str, words)]
                streams = {"stdout": output, "stderr": output}
                processes.append(subprocess.Popen(command, env=env, cwd=folder, **streams))
                undo.callback(processes[-1].kill)
            codes = exit_codes(processes)
        assert not any(codes), "".join(f"\n{log}:\n{log.read_text()[-6000:]}" for log in logs)
        return logs[0].read_text()

    def train(self, name, script, settings, *flags, before=(), ranks=1, **options):
        """Returns each rank's outcome."""
        words = [FOLDER / script, "--out=.", f"--settings={json.dumps(settings)}", *flags]
        self.run(name, *before, *words, ranks=ranks, **options)
        files = (self.directory / name / f"outcome{rank}.pt" for rank in range(ranks))
        return [torch.load(file, map_location="cpu") for file in files]


def check_from_ci_to_a_resumed_job(jobs, script, settings, checkpoint, ranks, before=()):
    """CI takes one step. The job has another seed and may not record. It and the plain job then
    each resume from the other's checkpoint."""
    in_ci, job = settings | {"max_steps": 1}, settings | {"seed": 7}
    strict = {"ranks": ranks, "before": before, "MEGAAOT_ON_MISS": "error"}
    resume = {name: f"--resume={jobs.directory / name / checkpoint}" for name in ("ours", "plain")}
    with ThreadPoolExecutor(1) as aside:
        plain = aside.submit(jobs.train, "plain", script, job, ranks=ranks)
        jobs.train("ci", script, in_ci, "--megaaot", ranks=ranks, is_recording=True)
        ours = jobs.train("ours", script, job, "--megaaot", **strict)
        torch.testing.assert_close(ours, plain.result(), **CLOSE)
        plain = aside.submit(jobs.train, "plain-resumed", script, job, resume["ours"], ranks=ranks)
        ours = jobs.train("ours-resumed", script, job, "--megaaot", resume["plain"], **strict)
        torch.testing.assert_close(ours, plain.result(), **CLOSE)


TRAINER_JOBS = [
    pytest.param({"kind": "llama", "longest": 100}, 1, id="llama"),
    pytest.param({"kind": "bert", "examples": 22}, 2, id="bert-on-two-ranks"),
    pytest.param({"kind": "lora", "examples": 16, **COMPILED}, 1, id="lora-compiled"),
]
# On a GPU, every model on one rank and on two.
TRAINER_JOBS += HAS_GPU * [
    pytest.param({"kind": "llama", "longest": 100}, 2, id="llama-on-two-ranks"),
    pytest.param(
        {"kind": "llama", "examples": 16, **COMPILED}, 2, id="llama-compiled-on-two-ranks"
    ),
    pytest.param({"kind": "bert", "longest": 100}, 1, id="bert"),
    pytest.param({"kind": "lora", "gradient_checkpointing": True}, 2, id="lora-on-two-ranks"),
]


@pytest.mark.parametrize(("settings", "ranks"), TRAINER_JOBS)
def test_a_trainer_from_ci_to_a_resumed_job(jobs, settings, ranks):
    before = ["-c", NOT_COMPILING] if "torch_compile" in settings else []
    check_from_ci_to_a_resumed_job(jobs, "trainer_job.py", settings, "checkpoint-2", ranks, before)


@pytest.mark.parametrize(
    ("kind", "ranks"), [("resnet10t", 1), ("resnet10t" if HAS_GPU else "small", 2)]
)
def test_lightning_from_ci_to_a_resumed_job(jobs, kind, ranks):
    settings = {"kind": kind} | ({"num_nodes": 2, "strategy": "ddp"} if ranks > 1 else {})
    check_from_ci_to_a_resumed_job(jobs, "lightning_job.py", settings, "epoch=0.ckpt", ranks)


TEXT = Path(json.decoder.__file__)
SMALL = ["--layers=1", "--width=32"]


@pytest.mark.parametrize(
    "words",
    [
        ["train_text.py", TEXT, *SMALL, "--steps=4", "--accumulation=2", "--precision=fp16"],
        [
            *("train_transformers.py", "--text", TEXT, *SMALL, "--output_dir=out", "--max_steps=2"),
            *("--logging_steps=1", "--disable_tqdm=1", f"--use_cpu={not HAS_GPU}"),
        ],
        ["train_lightning.py", "--model=test_resnet", "--images=64", "--epochs=1"],
    ],
    ids=lambda words: words[0],
)
def test_an_example_trains_as_it_does_with_megaaot_disabled(jobs, words):
    def numbers(name, **variables):
        printed = jobs.run(name, EXAMPLES / words[0], *words[1:], **variables)
        return [float(n) for n in re.findall(r"(?:loss |loss': '|accuracy )([\d.]+)", printed)]

    plain = numbers("plain", MEGAAOT_DISABLE="1")
    assert not (jobs.directory / "cache").exists()
    assert plain and numbers("ours") == pytest.approx(plain, rel=2e-3)
    assert (jobs.directory / "cache").exists()
