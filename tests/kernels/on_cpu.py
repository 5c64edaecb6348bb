"""Compiles the kernel library's source for the CPU, with the stand-ins of tests/kernels/cpu."""

import os
import shutil
import subprocess
from pathlib import Path

TOOLS = Path(os.environ["MEGAAOT_TOOLKIT"]) / "bin"
OPTIONS = ["-std=c++17", "-Og", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
CHECKS = ["-fsanitize=alignment,bounds,null", "-fsanitize-trap=all"]


def compile_in(directory, text, *options):
    """Makes a.out there."""
    stand_ins = *Path("tests/kernels/cpu").iterdir(), Path("tests/fake/cpu_kernels.h")
    for file in (*Path("kernels").glob("*.cu*"), *stand_ins):
        shutil.copyfile(file, directory / file.name)
    (directory / "main.cc").write_text(text)
    subprocess.run(
        [TOOLS / "g++", *OPTIONS, *CHECKS, *options, "main.cc"], cwd=directory, check=True
    )
    return directory / "a.out"


def library_of(symbols, directory):
    """A library for FAKE_CUDA_KERNELS, with the built-in kernels that have these symbols."""
    # compress.cu has PTX of its own.
    sources = sorted({file.name for file in Path("kernels").glob("*.cu")} - {"compress.cu"})
    lines = [f'#include "{name}"' for name in ("launches.h", *sources)]
    lines.append("void run_on_cpu(const CpuLaunch *given) {")
    names = subprocess.check_output([TOOLS / "c++filt", "--no-params", *symbols], text=True)
    for symbol, name in zip(symbols, names.splitlines(), strict=True):
        call = f"auto kernel = &{name}; return cpu::launch(*given, kernel);"
        lines.append(f'if (!std::strcmp(given->symbol, "{symbol}")) {{ {call} }}')
    return compile_in(
        directory, "\n".join([*lines, "cpu::fail(given->symbol); }"]), "-shared", "-fPIC"
    )
