"""What the benchmarks share: their options, their folder, and the processes that they start."""

import argparse
import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

TOP = Path.cwd()
HERE = TOP / "tools/benchmarks/gpu"
COMMAND = TOP / "tools/command/megaaot"
LIBRARY = TOP / "aot/record/libmegaaot_aot.so"

PROCESS_SECONDS = 480
# By size, each model's title.
GPT_SIZES = {"124m": "GPT-2 124M", "small": "GPT-2 small"}
SIZES = GPT_SIZES | {"llama-1b": "a 1.2B Llama", "llama-8b": "an 8B Llama"}
# The large packages that a trainer imports, parts of them only when it compiles.
PACKAGES = ("torch", "triton", "sympy", "networkx", "transformers")

Json = dict[str, Any]


class Failure(Exception):
    """It ends one measurement, and the others go on."""


def make_parser(
    description: str | None, names: Iterable[str], sizes: Iterable[str] = GPT_SIZES
) -> argparse.ArgumentParser:
    known = list(names)

    def name(text: str) -> str:
        if text not in known:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
        return text

    def count(text: str) -> int:
        if not text.isdigit() or int(text) < 1:
            raise argparse.ArgumentTypeError("it takes a whole number, 1 or more")
        return int(text)

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", type=name, help=f"any of {', '.join(known)}")
    parser.add_argument("--size", choices=list(sizes), default="124m", help="of the model")
    parser.add_argument("--runs", type=count, help="new processes for each figure")
    parser.add_argument("--work", type=Path, help="keeps compiles and recordings for the next run")
    parser.add_argument(
        "--shared", type=Path, help="the shared cache's filesystem (that of --work)"
    )
    return parser


class Workshop:
    def __init__(self, folder: Path, size: str, shared: Path | None, target: str) -> None:
        # A key doesn't change with megaaot's version, but what it records may.
        version = hashlib.sha256(LIBRARY.read_bytes() + COMMAND.read_bytes()).hexdigest()[:12]
        self.size, self.target, self.torch = size, target, folder / size / "torch"
        self.folder, self._bytecode = folder / size / version, folder / "bytecode"
        self.shared = (shared or self.folder) / f"shared-{version}"
        for made in (self.folder, self.shared, self.torch):
            made.mkdir(parents=True, exist_ok=True)
        self._unrecordable: set[str] = set()
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("MEGAAOT_") or name in ("MEGAAOT_TOOLKIT", "MEGAAOT_GRAPHS")
        }
        paths = [f"{TOP}/python", f"{TOP}/examples/pytorch", os.environ.get("PYTHONPATH")]
        self.env |= {
            "PYTHONPATH": ":".join(filter(None, paths)),
            "MEGAAOT_LIBRARY": str(LIBRARY),
            "MEGAAOT_COMMAND": str(COMMAND),
            "MEGAAOT_CACHE": str(self.folder / "cache"),
        }

    def run(
        self, *words: object, env: Mapping[str, object] | None = None
    ) -> tuple[float, list[Json]]:
        """Returns when the process was started, and the lines of JSON that it printed."""
        command = [str(word) for word in words]
        merged = self.env | {name: str(value) for name, value in (env or {}).items()}
        started = time.time()
        try:
            done = subprocess.run(
                command,
                env=merged,
                cwd=self.folder,
                capture_output=True,
                text=True,
                timeout=PROCESS_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise Failure(f"{error}:\n{(error.stderr or b'')[-3000:]!r}") from None
        if done.returncode:
            raise Failure(
                f"{' '.join(command)} ended with {done.returncode}:\n{done.stderr[-3000:]}"
            )
        lines = done.stdout.splitlines()
        return started, [json.loads(line) for line in lines if line.startswith('{"')]

    def cache_bytecode(self) -> None:
        """Has later processes keep Python's bytecode, and compiles the large packages' now.
        Otherwise imports would be timed as if each process were the first after an install."""
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.env.setdefault("PYTHONPYCACHEPREFIX", str(self._bytecode))
        specs = filter(None, map(importlib.util.find_spec, PACKAGES))
        folders = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
        # It fails if any file is for another release of Python, and compiles the others.
        with contextlib.suppress(Failure):
            self.run(sys.executable, "-m", "compileall", "-qq", "-j0", *folders, TOP / "python")

    def emptied(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def build(self, manifest: Path, *options: object) -> Path:
        lock = self.folder / f"{manifest.stem}.lock"
        self.run(COMMAND, "build", manifest, "--lock", lock, f"--arch={self.target}", *options)
        return lock

    @staticmethod
    def torch_caches(folder: Path) -> dict[str, object]:
        variables = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        return {variable: folder / variable.lower() for variable in variables}

    def trainer(self, way: str, *words: object) -> list[object]:
        return [sys.executable, HERE / "trainer.py", way, self.size, *words]

    def recording(self, model: str) -> tuple[Path, Json]:
        """The lock file of the "compiled", "deferred" or "eager" step, or of its "shapes", and what
        `megaaot record` said. GPT-2's state for the first is saved in the folder `state`."""
        lock, report = self.folder / f"{model}.lock", self.folder / f"{model}.json"
        if model in self._unrecordable:
            raise Failure(f"the {model} step couldn't be recorded")
        if not report.exists():
            # It isn't tried again if it fails, which takes as long as succeeding.
            self._unrecordable.add(model)
            print(f"recording the {model} step", file=sys.stderr, flush=True)
            record = [COMMAND, "record", "--json", "--lock", lock, "--shared", self.shared, "--"]
            caches = self.torch_caches(self.torch / "warm")
            _, (said,) = self.run(*record, *self.trainer(f"record-{model}"), env=caches)
            report.write_text(json.dumps(said))
            self._unrecordable.remove(model)
        return lock, json.loads(report.read_text())


@contextlib.contextmanager
def open_workshop(options: argparse.Namespace) -> Iterator[Workshop]:
    # Another process asks, so that this one never holds the GPU.
    asked = subprocess.run([HERE / "empty"], capture_output=True, text=True)
    if asked.returncode:
        sys.exit(f"this benchmark needs a GPU: {asked.stderr}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.work or Path(temporary)).resolve()
        shared = options.shared and options.shared.resolve()
        yield Workshop(folder, options.size, shared, json.loads(asked.stdout)["target"])
