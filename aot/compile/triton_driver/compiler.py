"""Triton itself: its settings, and the files and tools that it compiles with."""

import functools
import hashlib
import importlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

TOOL_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH")
# Triton's default for this depends on its release.
DEFAULT_OPTIONS = {"enable_fp_fusion": True}


def import_triton() -> Any:
    """Imports it without the variables that would change its code from one shell to the next."""
    for name in list(os.environ):
        if name.startswith("TRITON_") and name not in TOOL_VARIABLES:
            del os.environ[name]
    os.environ.pop("PTXAS_OPTIONS", None)
    triton = importlib.import_module("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        sys.exit(f"its Triton is {triton.__version__}")
    for name in triton._C.libtriton.get_cache_invalidating_env_vars():
        os.environ.pop(name, None)
    return triton


def settle(triton: Any) -> None:
    """Undoes settings of the user's file that would bring paths or other files into the code."""
    triton.knobs.compilation.disable_line_info = True
    triton.knobs.compilation.override = False
    triton.knobs.cache.manager_class = None


def gpu_target(triton: Any, sm: int) -> Any:
    return triton.backends.compiler.GPUTarget("cuda", sm, 32)


def digest(data: str | bytes) -> str:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(data).hexdigest()


@functools.cache
def file_digest(path: str) -> str:
    return digest(Path(path).read_bytes())


@functools.cache
def describe_assembler(path: str) -> str:
    """By its version too, since it may be a script that runs another."""
    return digest(subprocess.check_output([path, "--version"])) + file_digest(path)


@functools.cache
def describe_installation(triton: Any) -> str:
    """Covers a Triton that was patched or built from source, whose version needn't say so."""
    folder = Path(triton.__file__).parent
    lines = [
        f"{path.relative_to(folder)} {file_digest(str(path))}"
        for path in sorted(folder.rglob("*.py"))
    ]
    # The library has half a gigabyte. Its start has its build id and its table of segments.
    with open(triton._C.libtriton.__file__, "rb") as library:
        lines.append(f"{digest(library.read(1 << 16))} {os.fstat(library.fileno()).st_size}")
    return digest("\n".join(lines))


def describe_compiler(triton: Any, targets: list[int]) -> str:
    """Triton, its present settings, and the ptxas and libdevice that it chooses for each target."""
    nvidia = importlib.import_module("triton.backends.nvidia.compiler")
    variables = triton._C.libtriton.get_cache_invalidating_env_vars()
    lines = [describe_installation(triton), repr(sorted(variables.items()))]
    lines.append(repr(triton.knobs.language.knobs))
    for sm in targets:
        options = nvidia.CUDABackend(gpu_target(triton, sm)).parse_options(dict(DEFAULT_OPTIONS))
        # The options' hash has the contents of the libraries that they name.
        lines += [options.hash(), describe_assembler(nvidia.get_ptxas(sm).path)]
    return digest("\n".join(lines))
