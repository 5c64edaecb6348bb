"""Runs trainers. Each line of input is a job, which is done in a new process and leaves a report.

usage: worker.py DEVICE [MODULE...]

Importing PyTorch takes most of a small job's time. So on the simulated GPU this imports it and the
MODULEs once, and forks for each job. CUDA doesn't survive a fork, so on a real one it does one job.
"""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

JOB_SECONDS = 240


def _describe(value):
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


class Operators(TorchDispatchMode):
    """Notes each operator with its scalars and its tensors' shapes, as a capture keeps them."""

    def __init__(self, device):
        super().__init__()
        self.seen = []
        self._kernel = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device.upper()))

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @torch._disable_dynamo
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "aten":
            self.seen.append(f"{func} {pytree.tree_map(_describe, (args, kwargs))}")
        if func.namespace in ("aten", "prims", "profiler"):
            return func(*args, **kwargs)
        # What counts of a custom operator is what its body dispatches.
        with self:
            return func.redispatch(self._kernel, *args, **kwargs)


def _train(trainer, step, operators, job):
    report = {"losses": [], "keys": [], "operators": [], "error": None, "message": None}
    megaaot = sys.modules["megaaot"]
    try:
        for batch in trainer.batches:
            operators.seen = []
            loss = step(batch)
            report["operators"].append(operators.seen)
            operators.seen = []
            report["losses"].append(trainer.between_steps(loss).item())
            report["keys"].append(getattr(step, "key", None))
    except megaaot.Error as error:
        # A folder is named after its test, and so after the very thing that a message must name.
        report |= {"error": type(error).__name__, "message": str(error).replace(job["root"], "")}
    return report | {"switch": repr(eval(job["switch"], vars(trainer)))}


def run(job, device):
    """Returns a report of the training, and one of more training after the job's change."""
    os.environ["MEGAAOT_CACHE"] = f"{job['root']}/cache"
    os.chdir(job["folder"])
    sys.path[:0] = [job["folder"], f"{job['folder']}/site-packages"]
    adapter, operators = importlib.import_module("megaaot.torch"), Operators(device)
    # It is entered first, so that it sees what the trainer's own modes make of an operator.
    if job["on_miss"] is None:
        operators.__enter__()
    trainer = importlib.import_module("trainer")
    step = trainer.train
    if job["on_miss"]:
        state = {"model": trainer.model, "optimizer": trainer.optimizer}
        step = adapter.step(step, name="t", state=state, on_miss=job["on_miss"], **trainer.options)
    report = _train(trainer, step, operators, job)
    if job["change"] and not report["error"]:
        exec(job["change"], vars(trainer))
        report["changed"] = _train(trainer, step, operators, job)
    return report


def _do_and_exit(job, device):
    signal.alarm(JOB_SECONDS)
    log = os.open(f"{job['root']}/log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    try:
        Path(job["root"], "report.json").write_text(json.dumps(run(job, device)))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)


def _warm_up_compiler():
    """Its first use takes seconds."""
    torch.hub.tqdm.monitor_interval = 0  # or its progress bar starts a thread
    for backend in ("eager", "aot_eager"):
        x = torch.ones(2, requires_grad=True)
        torch.compile(lambda x: x.sin().sum(), backend=backend)(x).backward()
        torch.compiler.reset()


def main(device, *modules):
    if device == "cuda":
        _do_and_exit(json.loads(input()), device)
    importlib.import_module("simulated_gpu").install()
    for name in ("torch._dynamo", *modules):
        importlib.import_module(name)
    if os.environ.get("WARM_UP_COMPILER"):
        _warm_up_compiler()
    # A collection would otherwise copy every page in each child.
    gc.freeze()
    with contextlib.suppress(EOFError):
        while job := json.loads(input()):
            child = os.fork()
            if not child:
                _do_and_exit(job, device)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
