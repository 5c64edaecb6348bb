"""Tries architectures of transformers, and optimizers, from a miss and from a hit in a new process.

It prints each verdict as it comes, and writes docs/reference/tried.md, which gives the method. It
fails if any case is WRONG or failed, or if under 90% of the architectures or optimizers work.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import survey_page
import survey_verdicts
from survey_verdicts import (
    CALLED,
    FAILED,
    OPTIMIZER,
    REFUSED,
    WORKS,
    WRONG,
    Result,
    Stopped,
    Verdict,
)

HERE = Path(__file__).absolute().parent
TOP = HERE.parents[2]
SERVER = [sys.executable, "-u", str(HERE / "survey_server.py")]
BETWEEN = "between two graphs"  # as the adapter's warning says it

SHARE_THAT_MUST_WORK = 0.9
MISS_SEED, HIT_SEED = 1, 2  # of the starting weights
FIRST_PLAIN_RUNS, ALL_PLAIN_RUNS = 2, 14
# The seeded fault that the rule must reject: each update of a matrix is longer by this share.
ARCHITECTURE_FAULT, OPTIMIZER_FAULT = 0.25, 0.05


class Server:
    """One interpreter of survey_server.py. Any thread may give it a task."""

    def __init__(self, names: list[str], env: dict[str, str]) -> None:
        self.env = env
        self._process = subprocess.Popen(
            [*SERVER, "serve", *names], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
        )
        self._statuses: dict[str, Future[int]] = defaultdict(Future)

    def start(self) -> dict[str, str]:
        """Waits for its imports, and returns the family of each case."""
        assert self._process.stdout
        cases: dict[str, str] = json.loads(self._process.stdout.readline() or "{}")
        if not cases:
            sys.exit("the survey couldn't start")
        threading.Thread(target=self._collect, daemon=True).start()
        return cases

    def _collect(self) -> None:
        for line in self._process.stdout or ():
            stem, status = json.loads(line)
            self._statuses[stem].set_result(status)

    def run(self, task: dict[str, Any]) -> Any:
        """Returns what the task gave, or raises Stopped."""
        assert self._process.stdin
        ended = self._statuses[task["stem"]]
        os.write(self._process.stdin.fileno(), f"{json.dumps(task)}\n".encode())
        status = ended.result(task["seconds"] + 60)
        if status == -signal.SIGALRM:
            raise Stopped(f"it ran out of time in the {task['way']} run")
        if status:
            raise Stopped(f"the {task['way']} run ended with status {status}")
        return outcome_of(task)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def outcome_of(task: dict[str, Any]) -> Any:
    outcome = pickle.loads(Path(f"{task['stem']}.pickle").read_bytes())
    if isinstance(outcome, Stopped):
        raise outcome
    return outcome


class Trial:
    """Takes one case through its runs."""

    def __init__(
        self, verdict: Verdict, folder: Path, servers: tuple[Server, Server], seconds: int
    ) -> None:
        self.verdict, self._folder, self._seconds = verdict, folder, seconds
        self._first, self._second = servers
        self._is_optimizer = verdict.family == OPTIMIZER
        self._update_share = survey_verdicts.UPDATE_SHARE if self._is_optimizer else 0
        self._plains: dict[int, list[Result]] = {MISS_SEED: [], HIT_SEED: []}
        self._started, self._tasks, self._stem = 0.0, 0, ""

    def log(self) -> str:
        """What the last run printed."""
        return Path(f"{self._stem}.log").read_text(errors="replace")

    def _task(self, way: str, **fields: Any) -> dict[str, Any]:
        self._tasks += 1
        self._stem = str(self._folder / f"{self._tasks}-{way}")
        # The hit gets none of the compiler's files from the earlier runs.
        compiled = self._folder / ("hit-compiled" if way == "hit" else "compiled")
        env = {
            "MEGAAOT_CACHE": str(self._folder / "cache"),
            "MEGAAOT_EVENTS": f"{self._stem}.events",
            "TORCHINDUCTOR_CACHE_DIR": str(compiled),
        }
        left = max(1, round(self._started + self._seconds - time.monotonic()))
        name = self.verdict.name
        return {"way": way, "name": name, "stem": self._stem, "env": env, "seconds": left, **fields}

    def _add_plain_runs(self, count: int, seeds: list[int], *others: Any) -> list[Result]:
        """Brings each seed's plain runs up to `count`. Returns the results of the `others`."""
        runs = [
            {"seed": seed, "rounding": number if self._is_optimizer else 0}
            for seed in seeds
            for number in range(len(self._plains[seed]), count)
        ]
        results: list[Result] = self._first.run(self._task("plain", runs=[*runs, *others]))
        for run, result in zip(runs, results, strict=False):
            if survey_verdicts.has_overflowed(result):
                raise Stopped("the plain run has an infinity or a NaN")
            self._plains[run["seed"]].append(result)
        return results[len(runs) :]

    def _difference(self, result: Result, seed: int) -> str | None:
        return survey_verdicts.difference(result, self._plains[seed], self._update_share)

    def _check_rule_rejects(self, faulty: Result) -> None:
        if not self._difference(faulty, MISS_SEED):
            raise Stopped("the plain runs are so far apart that a seeded fault passes")

    def _judge(self, result: Result, seed: int, faulty: Result) -> str | None:
        if self._difference(result, seed) and len(self._plains[seed]) < ALL_PLAIN_RUNS:
            self._add_plain_runs(ALL_PLAIN_RUNS, [seed])
            self._check_rule_rejects(faulty)
        self.verdict.is_exact &= any(
            survey_verdicts.is_exact(result, plain) for plain in self._plains[seed]
        )
        return self._difference(result, seed)

    def _miss(self) -> Result:
        result: Result = self._first.run(self._task("miss", seed=MISS_SEED))
        events = map(json.loads, Path(f"{self._stem}.events").read_text().splitlines())
        saves = [one for one in events if one["name"] == "after_aot_artifact_save"]
        self.verdict.recordings = len({one["attributes"]["key"] for one in saves})
        self.verdict.plain_calls = result.plain_calls
        self.verdict.place = BETWEEN if BETWEEN in self.log() else "in the graph"
        if CALLED not in self.log():
            raise Stopped("the miss's log doesn't show the function's calls")
        return result

    def _record_the_rest(self) -> None:
        task = self._task("record", seed=MISS_SEED)
        env = self._first.env | task["env"]
        command = [env["MEGAAOT_COMMAND"], "record", "--lock", f"{self._stem}.lock", "--"]
        with open(f"{self._stem}.log", "w") as log:
            command += [*SERVER, "do", json.dumps(task)]
            subprocess.run(command, stdout=log, stderr=log, env=env, timeout=task["seconds"])
        outcome_of(task)

    def _hit(self) -> Result:
        try:
            result: Result = self._second.run(self._task("hit", seed=HIT_SEED))
        except Stopped as stopped:
            raise Stopped(f"in a new process: {stopped.message}") from None
        if result.plain_calls or CALLED in self.log():
            raise Stopped("the hit called the function")
        if result.compiled_graphs:
            raise Stopped(f"the hit compiled {result.compiled_graphs} graphs")
        return result

    def _compare(self) -> tuple[str, str]:
        stretch = OPTIMIZER_FAULT if self._is_optimizer else ARCHITECTURE_FAULT
        fault = {"seed": MISS_SEED, "stretch": stretch}
        (faulty,) = self._add_plain_runs(FIRST_PLAIN_RUNS, [MISS_SEED, HIT_SEED], fault)
        self._check_rule_rejects(faulty)
        self.verdict.is_exact = True
        if found := self._judge(self._miss(), MISS_SEED, faulty):
            return WRONG, f"from a miss, {found}"
        if self.verdict.plain_calls:
            self._record_the_rest()
        if found := self._judge(self._hit(), HIT_SEED, faulty):
            return WRONG, f"from a hit, {found}"
        return WORKS, ""

    def run(self) -> "Trial":
        self._folder.mkdir()
        verdict, self._started = self.verdict, time.monotonic()
        try:
            verdict.word, verdict.cause = self._compare()
        except Stopped as stopped:
            verdict.line = survey_verdicts.named_line(stopped.message)
            verdict.word = REFUSED if stopped.is_refusal and verdict.line else FAILED
            lacks_line = stopped.is_refusal and not verdict.line
            verdict.cause = f"{'refused with no line: ' if lacks_line else ''}{stopped.message}"
        except (OSError, TimeoutError, subprocess.TimeoutExpired) as error:
            verdict.word, verdict.cause = FAILED, repr(error)
        verdict.seconds = time.monotonic() - self._started
        return self


def report(trial: Trial, with_errors: bool) -> None:
    verdict = trial.verdict
    if verdict.word == WORKS:
        place = f", {verdict.place}" if verdict.family == OPTIMIZER else ""
        detail = (
            f"{verdict.recordings} recorded, {verdict.plain_calls} plain, "
            f"{survey_page.agreement(verdict)}{place}"
        )
    else:
        detail = survey_verdicts.without_folders(verdict.cause)
        detail = detail if with_errors else " ".join(detail.split())[:300]
    print(f"{verdict.name:24} {verdict.word:8}{verdict.seconds:4.0f} s  {detail}", flush=True)
    if with_errors and verdict.word == FAILED:
        print(trial.log().replace(f"{CALLED}\n", ""), flush=True)


def environment(folder: Path) -> dict[str, str]:
    """For the servers: megaaot's defaults, with the library of this tree unless one is named."""
    kept = ("MEGAAOT_LIBRARY", "MEGAAOT_COMMAND", "MEGAAOT_TOOLKIT")
    env = {
        "MEGAAOT_LIBRARY": str(TOP / "aot/record/libmegaaot_aot.so"),
        "MEGAAOT_COMMAND": str(TOP / "tools/command/megaaot"),
        **{k: v for k, v in os.environ.items() if k in kept or not k.startswith("MEGAAOT_")},
        "PYTHONPATH": ":".join(filter(None, [os.environ.get("PYTHONPATH"), f"{TOP}/python"])),
        # A library that asks whether there is a GPU then leaves the driver alone.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
    }
    # Where PyTorch is installed with no bytecode, each run would compile what it imports late.
    torch = importlib.util.find_spec("torch")
    if torch and not os.path.exists(torch.cached or ""):
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        env.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
    return env


def survey(options: argparse.Namespace, folder: Path) -> tuple[list[Verdict], dict[str, str]]:
    """Returns the verdicts in the order of the lists, and what they were reached on."""
    env = environment(folder)
    first = Server(options.only, env | {"PYTHONHASHSEED": "1"})
    second = Server(options.only, env | {"PYTHONHASHSEED": "2", "MEGAAOT_ON_MISS": "error"})
    with contextlib.closing(first), contextlib.closing(second):
        cases, _ = first.start(), second.start()
        task = {"way": "describe", "stem": str(folder / "machine"), "env": {}, "seconds": 60}
        try:
            machine = first.run(task)
        except Stopped as stopped:
            sys.exit(f"the survey needs a GPU: {stopped.message}")
        print(f"{len(cases)} cases on one {machine['card']}, {machine['versions']}", flush=True)
        trials = [
            Trial(Verdict(name, family), folder / str(number), (first, second), options.seconds)
            for number, (name, family) in enumerate(cases.items())
        ]
        # Those that compile take longest, so they start first.
        ordered = sorted(trials, key=lambda one: "compile" not in one.verdict.name.lower())
        pool = ThreadPoolExecutor(options.jobs)
        try:
            for done in as_completed([pool.submit(one.run) for one in ordered]):
                report(done.result(), options.errors)
        finally:
            pool.shutdown(cancel_futures=True)
    return [one.verdict for one in trials], machine


def passes(verdicts: list[Verdict]) -> bool:
    words = [one.word for one in verdicts]
    is_enough = words.count(WORKS) >= SHARE_THAT_MUST_WORK * len(words)
    return is_enough and WRONG not in words and FAILED not in words


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="NAME", help="cases, architectures or optimizers")
    add("--jobs", type=int, default=min(16, len(os.sched_getaffinity(0))), help="cases at a time")
    add("--seconds", type=int, default=240, help="the time limit for each case")
    add("--errors", action="store_true", help="prints whole errors, and a failed run's log")
    add("--page", type=Path, help="where to write the page. With --only, the default is nowhere")
    options = parser.parse_args()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        verdicts, machine = survey(options, Path(folder))
    halves = survey_page.halves(verdicts)
    for heading, half in halves.items():
        print(f"{heading}: {survey_page.summary(half)}")
    print(f"The survey took {time.monotonic() - started:.0f} s")
    if options.page or not options.only:
        path = options.page or TOP / "docs/reference/tried.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(survey_page.page(verdicts, **machine))
        print(f"Wrote {path}")
    return 0 if all(map(passes, halves.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
