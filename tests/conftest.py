"""Fixtures for the tests that run whole programs. They start at the top of the tree of files."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

TOP = Path.cwd()


class Command:
    """Runs megaaot in a directory of its own, with a local cache of its own."""

    def __init__(self, directory):
        self.top = TOP
        self.program = TOP / "tools/command/megaaot"
        self.directory = directory
        self.cache = directory / "cache"
        self.events_file = directory / "events.jsonl"
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("MEGAAOT_") or name == "MEGAAOT_TOOLKIT"
        }
        self.env |= {"MEGAAOT_CACHE": str(self.cache), "MEGAAOT_EVENTS": str(self.events_file)}

    def start(self, *arguments, env=None, prefix=(), **options):
        """`env` adds to the environment; None takes a variable out. `prefix` wraps the command."""
        merged = {name: str(v) for name, v in (self.env | (env or {})).items() if v is not None}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.directory}
        words = [str(word) for word in (*prefix, self.program, *arguments)]
        return subprocess.Popen(words, env=merged, text=True, **(pipes | options))

    def __call__(self, *arguments, code=0, **options):
        """Asserts the exit code, unless `code` is None."""
        with self.start(*arguments, **options) as process:
            try:
                out, err = process.communicate(timeout=240)
            finally:
                process.kill()
        assert code is None or process.returncode == code, f"{arguments}\n{out}\n{err}"
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def events(self, name=None):
        """The events since the last call."""
        lines = self.events_file.read_text().splitlines() if self.events_file.exists() else []
        self.events_file.unlink(missing_ok=True)
        return [event for event in map(json.loads, lines) if name in (None, event["name"])]


@pytest.fixture
def megaaot(tmp_path):
    return Command(tmp_path)


@pytest.fixture
def regression(tmp_path):
    """The manifest of a copy of the regression example, which the test may edit."""
    copy = tmp_path / "regression"
    copy.mkdir()
    for pattern in ("*.yaml", "*.cu", "*.cuh"):
        for file in (TOP / "examples/regression").glob(pattern):
            shutil.copyfile(file, copy / file.name)
    return copy / "regression.yaml"


@pytest.fixture(scope="session")
def recorder_env():
    """Where Python finds the package, and the package its library and its command."""
    return {
        "PYTHONPATH": f"{TOP}/python:{TOP}/examples/pytorch",
        "MEGAAOT_LIBRARY": f"{TOP}/aot/record/libmegaaot_aot.so",
        "MEGAAOT_COMMAND": f"{TOP}/tools/command/megaaot",
    }


@pytest.fixture
def recorder(megaaot, recorder_env):
    megaaot.env |= recorder_env
    return megaaot
