"""Whole scripts for Trainer and Lightning, and the examples, in processes of their own.

The cases run on a GPU and on the simulated one. Each needs the fixture `jobs`.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).absolute().parent
EXAMPLES = FOLDER.parents[1] / "examples/pytorch"
HAS_GPU = torch.cuda.is_available()
CLOSE = {"rtol": 2e-3, "atol": 1e-4}
COMPILED = {"torch_compile": True} | ({} if HAS_GPU else {"torch_compile_backend": "aot_eager"})
# Runs a script, and fails if that calls torch.compile.
NOT_COMPILING = """
import runpy, sys, torch
torch.compile = lambda model=None, **_: sys.exit("it compiles")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Jobs:
    """Each run has a new directory, and another seed for Python's hashes."""

    def __init__(self, directory, command, variables, rank_variables):
        self.directory, self.command, self.rank_variables = directory, command, rank_variables
        self.variables = os.environ | variables | {"MEGAAOT_CACHE": str(directory / "cache")}
        self.variables |= {"OMP_NUM_THREADS": "1", "PYTHONPYCACHEPREFIX": str(directory.parent)}
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self.count = 0

    def run(self, *words, ranks=1, is_recording=False, **variables):
        """Returns what the first rank printed."""
        self.count += 1
        self.last = self.directory / f"run{self.count}"
        self.last.mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        logs = [self.last / f"rank{rank}.log" for rank in range(ranks)]
        with contextlib.ExitStack() as undo:
            processes = []
            for rank, log in enumerate(logs):
                env = self.variables | {"PYTHONHASHSEED": str(self.count)} | variables
                if ranks > 1:
                    env |= meeting | self.rank_variables(rank, ranks) | {"NODE_RANK": str(rank)}
                record = [self.command, "record", f"--lock=rank{rank}.lock", "--"] * is_recording
                output = undo.enter_context(log.open("w"))
                command = [*record, sys.executable, *map(str, words)]
                streams = {"stdout": output, "stderr": output}
                processes.append(subprocess.Popen(command, env=env, cwd=self.last, **streams))
                undo.callback(processes[-1].kill)
            for process, log in zip(processes, logs, strict=True):
                assert process.wait(900) == 0, log.read_text()[-6000:]
        return logs[0].read_text()

    def train(self, script, settings, *flags, before=(), ranks=1, **options):
        """Returns each rank's outcome."""
        words = [FOLDER / script, "--out=.", f"--settings={json.dumps(settings)}", *flags]
        self.run(*before, *words, ranks=ranks, **options)
        files = (self.last / f"outcome{rank}.pt" for rank in range(ranks))
        return [torch.load(file, map_location="cpu") for file in files]


def check_from_ci_to_a_resumed_job(jobs, script, settings, checkpoint, ranks, before=()):
    """CI takes one step. The job has another seed, may not record, and is resumed too."""
    in_ci, job = settings | {"max_steps": 1}, settings | {"seed": 7}
    strict = {"ranks": ranks, "before": before, "MEGAAOT_ON_MISS": "error"}
    jobs.train(script, in_ci, "--megaaot", ranks=ranks, is_recording=True)
    ours = jobs.train(script, job, "--megaaot", **strict)
    resume = f"--resume={jobs.last / checkpoint}"
    torch.testing.assert_close(ours, jobs.train(script, job, ranks=ranks), **CLOSE)
    resumed = jobs.train(script, job, "--megaaot", resume, **strict)
    torch.testing.assert_close(resumed, jobs.train(script, job, resume, ranks=ranks), **CLOSE)


TRAINER_JOBS = [
    pytest.param({"kind": "llama", "longest": 100}, 1, id="llama"),
    pytest.param({"kind": "bert", "examples": 22}, 2, id="bert-on-two-ranks"),
    pytest.param({"kind": "lora", "examples": 16, **COMPILED}, 1, id="lora-compiled"),
]
# On a GPU, every model on one rank and on two.
TRAINER_JOBS += HAS_GPU * [
    pytest.param({"kind": "llama", "longest": 100, **COMPILED}, 2, id="llama-on-two-ranks"),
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
    def numbers(**variables):
        printed = jobs.run(EXAMPLES / words[0], *words[1:], **variables)
        return [float(n) for n in re.findall(r"(?:loss |loss': '|accuracy )([\d.]+)", printed)]

    plain = numbers(MEGAAOT_DISABLE="1")
    assert not (jobs.directory / "cache").exists()
    assert plain and numbers() == pytest.approx(plain, rel=2e-3)
    assert (jobs.directory / "cache").exists()
