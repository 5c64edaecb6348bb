"""Imports PyTorch and the models once, and forks a new process for each of survey.py's runs.

    survey_server.py serve [NAME...]   prints the cases, then takes a task from each line of stdin
    survey_server.py do TASK           does one task in this process

A task is JSON. It leaves its results in STEM.pickle, and what it printed in STEM.log. When it ends,
a line on stdout gives its stem and its exit status. This process never touches the GPU, since a
fork couldn't use it afterwards.
"""

import contextlib
import faulthandler
import gc
import json
import os
import pickle
import signal
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any, NoReturn

import survey_training
import torch
import torch._dynamo
import transformers
from survey_architectures import ARCHITECTURES
from survey_verdicts import OPTIMIZER, Stopped


def describe_machine() -> dict[str, str]:
    is_real = survey_training.DEVICE == "cuda"
    return {
        "card": torch.cuda.get_device_name() if is_real else "simulated GPU",
        "versions": f"PyTorch {torch.__version__} and transformers {transformers.__version__}",
    }


def do(task: dict[str, Any]) -> None:
    outcome: object
    try:
        if task["way"] == "describe":
            outcome = describe_machine()
        elif task["way"] == "plain":
            # Each run has a new model, and past its limit Dynamo would run them uncompiled.
            torch._dynamo.config.recompile_limit = 256
            outcome = [survey_training.run_plainly(task["name"], **one) for one in task["runs"]]
        else:
            outcome = survey_training.run_recorded(task["name"], task["seed"])
    except Exception as error:
        traceback.print_exc()
        package = sys.modules.get("megaaot")
        is_refusal = package is not None and isinstance(error, package.UsageError)
        outcome = Stopped(
            str(error) if is_refusal else f"{type(error).__name__}: {error}", is_refusal
        )
    Path(f"{task['stem']}.pickle").write_bytes(pickle.dumps(outcome))


def work(task: dict[str, Any]) -> NoReturn:
    """Does the task in a process group of its own. At its time limit it prints where it was."""
    try:
        os.setpgid(0, 0)
        os.environ.update(task["env"])
        with open(f"{task['stem']}.log", "w") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(task["seconds"])
        do(task)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def supervise(task: dict[str, Any]) -> NoReturn:
    """Waits for the task, ends whatever it has left running, and reports."""
    worker = os.fork()
    if worker == 0:
        work(task)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)
    # One write, so that the lines of tasks that end together don't mix.
    os.write(sys.stdout.fileno(), f"{json.dumps([task['stem'], status])}\n".encode())
    os._exit(0)


def choose(names: list[str]) -> dict[str, str]:
    """The family of each case that is asked for. No names ask for all."""
    families = {name: one.family for name, one in ARCHITECTURES.items()}
    groups = {"architectures": list(families)}
    if not names or not set(names) <= {*families, *groups}:
        groups["optimizers"] = list(survey_training.optimizer_cases())
        families |= dict.fromkeys(groups["optimizers"], OPTIMIZER)
    chosen = [one for name in names or groups for one in groups.get(name, [name])]
    for name in set(chosen) - set(families):
        sys.exit(f"there is no case '{name}'; choose from {', '.join([*groups, *families])}")
    return {name: families[name] for name in chosen}


def serve(names: list[str]) -> None:
    cases = choose(names)
    for name in cases.keys() & ARCHITECTURES.keys():
        getattr(transformers, ARCHITECTURES[name].model_class)
    print(json.dumps(cases))
    # A collection in a fork would write to, and so copy, every page that holds an object.
    gc.freeze()
    # The imports start threads of their own, which are idle.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    for line in sys.stdin:
        if os.fork() == 0:
            supervise(json.loads(line))


def main() -> None:
    if sys.argv[1] == "serve":
        serve(sys.argv[2:])
    else:
        do(json.loads(sys.argv[2]))


if __name__ == "__main__":
    main()
