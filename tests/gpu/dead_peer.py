"""Kills one of two ranks in the middle of a step, and checks what the other one reads.

The ranks are unwary_trainer.c and unwary_trainer.py. One takes a step for each byte of its input.
It prints `ready` before each, `launched` when the step is queued, and then a line for each way of
reading the result: its name and a figure, or `error` and a message. After an error it prints
`cause` and what megaaot says of it, and exits with 1.

A trial's seed picks the rank that dies, the step, and one of these moments:

    before   The survivor is waiting in the step's collective, and the victim hasn't launched it.
    inside   The victim is waiting in the collective, and the survivor launches after its death.
    racing   Both have launched it. If the victim had done its part, the next step is the lost one.

The survivor must read nothing of the lost step, and all else as a run with no death does.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import random
import select
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from ranks import rank_env

TOP = Path.cwd()
BUNDLES = TOP / "tests/programs/bundles"
MOMENTS = ("before", "inside", "racing")
LAST_DEATH = 3  # the step, counting from 0
# Many jobs share the GPU, so each keeps NCCL small. Several can't have its status port.
LEAN_NCCL = {"NCCL_MAX_NCHANNELS": "2", "NCCL_RAS_ENABLE": "0", "GLOO_SOCKET_IFNAME": "lo"}


class TrialError(Exception):
    pass


def run_c(_options):
    program = TOP / "tests/ranks/unwary_trainer"
    os.execv(program, [program, BUNDLES / "parallel.lock"])


def run_python(options):
    if options.device == "cpu":
        importlib.import_module("simulated_ranks").install()
    return importlib.import_module("unwary_trainer").main(options.device)


class Rank:
    """A forked process, which a trial leads through its steps."""

    def __init__(self, run, options, folder, env):
        self._deadline, self._unread = options.deadline, b""
        self._name = f"rank{env.get('RANK', '')}"
        (commands, self._commands), (self._output, output) = os.pipe(), os.pipe()
        self.pid, self.code = os.fork(), None
        if self.pid == 0:
            code = 2
            try:
                os.chdir(folder)
                os.environ.update(env)
                os.dup2(commands, 0)
                os.dup2(output, 1)
                os.dup2(os.open(f"{self._name}.err", os.O_WRONLY | os.O_CREAT), 2)
                # The other rank's pipes must end when the trial closes them.
                os.closerange(3, 1024)
                sys.stdin = os.fdopen(0)
                code = run(options)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(code)
        os.close(commands)
        os.close(output)

    def _read_more(self):
        if not select.select([self._output], [], [], max(self._deadline - time.time(), 0))[0]:
            raise TrialError(f"{self._name} was still silent when the time was up")
        more = os.read(self._output, 65536)
        self._unread += more
        return bool(more)

    def until(self, word):
        """The lines before that one, as their first words and the rest."""
        while f"\n{word}\n".encode() not in b"\n" + self._unread:
            if not self._read_more():
                raise TrialError(f"{self._name} ended before '{word}', after {self._unread}")
        before, _, self._unread = (b"\n" + self._unread).partition(f"\n{word}\n".encode())
        return [line.partition(" ")[::2] for line in before.decode().splitlines() if line]

    def go(self):
        os.write(self._commands, b".")

    def finish(self):
        """Ends its input, and returns its exit code."""
        os.close(self._commands)
        while self._read_more():
            pass
        self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.code

    def kill(self):
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)
            self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


@dataclass
class Trial:
    seed: int
    moment: str | None  # None for the run with no death
    survivor: int = 0
    death: int = 0
    steps: tuple = field(default_factory=lambda: ([], []))  # the lines of each, by rank
    notes: list = field(default_factory=list)
    failure: str | None = None


def step_together(trial, ranks):
    """Returns how long it took."""
    start = time.time()
    for rank in ranks:
        rank.go()
    for rank, steps in zip(ranks, trial.steps, strict=True):
        steps.append(rank.until("ready"))
    return time.time() - start


def step_with_death(trial, ranks, delay):
    survivor, victim = ranks[trial.survivor], ranks[1 - trial.survivor]
    launching = {"before": [survivor], "inside": [victim], "racing": ranks}[trial.moment]
    for rank in launching:
        rank.go()
    heard = {rank: rank.until("launched") for rank in launching}
    time.sleep(delay)
    victim.kill()
    start = time.time()
    if trial.moment == "inside":
        survivor.go()
    steps = trial.steps[trial.survivor]
    steps.append(heard.get(survivor, []) + survivor.until("ready"))
    if trial.moment == "racing" and "error" not in dict(steps[-1]):
        trial.notes.append("the victim had done its part")
        trial.death += 1
        survivor.go()
        steps.append(survivor.until("ready"))
    trial.notes.append(f"answered in {time.time() - start:.1f} s")
    start = time.time()
    code = survivor.finish()
    trial.notes.append(f"exited in {time.time() - start:.1f} s")
    if code != 1:
        raise TrialError(f"the survivor's exit code is {code}, after {steps[-1]}")


def lead(trial, ranks):
    chance, start = random.Random(trial.seed), time.time()
    for rank in ranks:
        rank.until("ready")
    trial.notes.append(f"started in {time.time() - start:.1f} s")
    if trial.moment is None:
        for _ in range(LAST_DEATH + 1):
            step_together(trial, ranks)
        return
    trial.survivor, trial.death = chance.randrange(2), chance.randint(1, LAST_DEATH)
    seconds = min(step_together(trial, ranks) for _ in range(trial.death))
    step_with_death(trial, ranks, chance.random() ** 2 * seconds)


def logs_in(folder):
    texts = {path.name: path.read_text(errors="replace") for path in sorted(folder.glob("rank*"))}
    return "".join(f"\n--- {name}\n{text[-900:]}" for name, text in texts.items() if text)


def run_trial(job):
    trial, run, options, env = job
    folder = Path(tempfile.mkdtemp(dir=options.folder))
    if time.time() > options.deadline:
        trial.failure = "the time was up before it began"
        return trial
    ranks = [Rank(run, options, folder, env | rank_env(rank, 2)) for rank in range(2)]
    try:
        lead(trial, ranks)
    except (TrialError, OSError) as error:
        trial.failure = f"{error}{logs_in(folder)}"
    finally:
        for rank in ranks:
            rank.kill()
    return trial


def figures(lines):
    names = ("loss", "weights", "state_dict", "synchronized")
    return {name: float(rest) for name, rest in lines if name in names}


def find_fault(trial, reference):
    """Returns what is wrong with the trial, or None."""
    if trial.failure:
        return trial.failure
    if trial.moment is None:
        errors = [lines for steps in trial.steps for lines in steps if "error" in dict(lines)]
        return f"a step failed with no death: {errors[0]}" if errors else None
    *sound, lost = trial.steps[trial.survivor]
    if figures(lost):
        return f"the survivor read {figures(lost)} from the lost step"
    if "cause" not in dict(lost):
        return f"megaaot gave no cause, after {lost}"
    for index, (lines, due) in enumerate(zip(sound, reference.steps[trial.survivor], strict=False)):
        found, due = figures(lines), figures(due)
        if found.keys() != due.keys() or not all(
            math.isclose(found[name], due[name], rel_tol=1e-4, abs_tol=1e-6) for name in due
        ):
            return f"step {index} gave {lines}, and with no death {due}"
    return None


def record(options, env):
    """Imports PyTorch for all the forks to come, and records the step in one of them."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # which leaves CUDA fit to be forked
    start = time.time()
    importlib.import_module("torch._dynamo")
    folder = Path(tempfile.mkdtemp(dir=options.folder))
    recorder = Rank(run_python, options, folder, env)
    try:
        if recorder.finish() != 0:
            raise TrialError("it failed")
    except TrialError as error:
        sys.exit(f"python: cannot record: {error}{logs_in(folder)}")
    finally:
        recorder.kill()
    print(f"python: imported and recorded in {time.time() - start:.1f} s", flush=True)


def check(language, options):
    """Runs a language's trials side by side, and exits with 1 if any fails."""
    run, env = run_c, LEAN_NCCL | {"MEGAAOT_RANK_TIMEOUT": f"{options.timeout}s"}
    env["MEGAAOT_CACHE"] = f"{options.folder}/{language}"
    if language == "python":
        sys.path.append(str(TOP / "python"))
        env |= {"MEGAAOT_LIBRARY": str(TOP / "aot/record/libmegaaot_aot.so")}
        env |= {"MEGAAOT_COMMAND": str(TOP / "tools/command/megaaot"), "OMP_NUM_THREADS": "1"}
        record(options, env)
        run, env = run_python, env | {"MEGAAOT_ON_MISS": "error"}
    else:
        env["MEGAAOT_SHARED"] = str(BUNDLES / "shared")
    seeds = range(options.seed, options.seed + options.trials)
    trials = [Trial(0, None), *(Trial(seed, MOMENTS[seed % len(MOMENTS)]) for seed in seeds)]
    done, faults = [], 0
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for trial in pool.imap(run_trial, [(one, run, options, env) for one in trials]):
            done.append(trial)
            fault = find_fault(trial, done[0])
            faults += fault is not None
            show(language, trial, fault, in_full=faults <= 2 if fault else len(done) <= 2)
    print(f"{language}: {faults} of {len(trials)} runs failed, {options.trials} with a death")
    sys.exit(faults > 0)


def show(language, trial, fault, in_full):
    title = f"seed {trial.seed}, {trial.moment}, rank {trial.survivor} loses step {trial.death}"
    verdict = f"FAILED: {fault if in_full else fault[:100]}" if fault else "ok"
    notes = ", ".join(trial.notes)
    print(f"{language}, {title if trial.moment else 'no death'} ({notes}): {verdict}")
    if in_full and not fault:
        for name, rest in trial.steps[trial.survivor][-1]:
            print(f"    {name} {rest}"[:240])
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--language", choices=["c", "python"], help="by default, both at once")
    parser.add_argument("--trials", type=int, default=20, help="for each language")
    parser.add_argument("--jobs", type=int, default=6, help="trials at a time, for each language")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--seconds", type=float, default=95, help="after which trials fail")
    parser.add_argument("--timeout", type=float, default=30, help="MEGAAOT_RANK_TIMEOUT")
    parser.add_argument("--device", default="cuda", help="cpu is the simulated GPU")
    options = parser.parse_args()
    start = time.time()
    options.deadline = start + options.seconds
    with tempfile.TemporaryDirectory() as options.folder:
        # Where PyTorch is installed with no bytecode, each fork would compile what it imports.
        sys.pycache_prefix = sys.pycache_prefix or (
            f"{options.folder}/bytecode" if options.device == "cuda" else None
        )
        sys.dont_write_bytecode = sys.pycache_prefix is None
        checks = [
            multiprocessing.get_context("fork").Process(target=check, args=(language, options))
            for language in ([options.language] if options.language else ["c", "python"])
        ]
        for one in checks:
            one.start()
        for one in checks:
            one.join()
    has_failed = any(one.exitcode for one in checks)
    print(f"{'FAILED' if has_failed else 'passed'} in {time.time() - start:.0f} s")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
