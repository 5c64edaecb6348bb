"""Runs the variants of a kind of change, each time in a process that has run nothing else."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

_FOLDER = Path(__file__).absolute().parent


class Workers:
    """Keeps a worker for each hash seed and list of imports."""

    def __init__(self, device, env):
        self.device, self._running = device, {}
        paths = [str(_FOLDER.parent), *filter(None, [env.get("PYTHONPATH")])]
        self._env = os.environ | env | {"PYTHONPATH": os.pathsep.join(paths)}
        # A process with threads can't be forked safely.
        self._env |= {f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "MKL", "OPENBLAS")}
        self._env |= {"PYTHONDONTWRITEBYTECODE": "1", "HF_HUB_OFFLINE": "1"}

    def _start(self, is_first, imports):
        """The second hash seed's worker has compiled nothing, as a job that hits has not."""
        env = (
            {"PYTHONHASHSEED": "1", "WARM_UP_COMPILER": "1"}
            if is_first
            else {"PYTHONHASHSEED": "2"}
        )
        return subprocess.Popen(
            [sys.executable, "-m", "changes.worker", self.device, *imports],
            env=self._env | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def do(self, job, is_first, imports):
        """Returns the exit code of the job's process."""
        if self.device == "cuda":
            with self._start(is_first, imports) as worker:
                worker.communicate(json.dumps(job))
            return worker.returncode
        if (is_first, imports) not in self._running:
            self._running[is_first, imports] = self._start(is_first, imports)
        worker = self._running[is_first, imports]
        print(json.dumps(job), file=worker.stdin, flush=True)
        return worker.stdout.readline().strip()

    def close(self):
        for worker in self._running.values():
            worker.communicate()


class Runner:
    """Its runs share one cache. Each returns the worker's report."""

    def __init__(self, workers, root, kind, way):
        self._workers, self._root, self._kind, self._way = workers, root, kind, way

    def plain(self, variant, changes=False):
        """Without megaaot. With `changes`, it then makes the kind's change and trains on."""
        return self._run(variant, None, True, changes, "job")

    def first(self):
        """Variant a, with an empty cache."""
        return self._run("a", "record", True, False, "job")

    def later(self, variant, on_miss="error", changes=False, folder="job"):
        """With another hash seed."""
        return self._run(variant, on_miss, False, changes, folder)

    def _run(self, variant, on_miss, is_first, changes, folder):
        kind, result = self._kind, self._root / "report.json"
        kind.write(self._root / folder, variant, self._way, self._workers.device)
        job = {
            "root": str(self._root),
            "folder": str(self._root / folder),
            "on_miss": on_miss,
            "change": kind.fill(kind.change, "b") if changes and kind.change else None,
            "switch": kind.switch,
        }
        result.unlink(missing_ok=True)
        code = self._workers.do(job, is_first, kind.imports)
        assert result.exists(), f"exit {code}\n{(self._root / 'log').read_text()[-6000:]}"
        return json.loads(result.read_text(), object_hook=lambda one: types.SimpleNamespace(**one))
