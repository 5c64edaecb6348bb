"""Small manifests, and a compiler that fails on request."""

import shutil
from pathlib import Path

KERNEL = "__global__ void k(float *x) { *x = 1; }\n"

# The tests assert on these lines and columns.
MANIFEST = """\
name: small
kernels:
  k:
    source: k.cu
    entry: {entry}
    {kernel}
buffers:
  output:
    x: f32[4]
    y: f32[4]
graphs:
  step:
    - launch: k({arguments})
      grid: {grid}
      block: {block}
      shared: {shared}
{rest}
"""


def small(directory, source=KERNEL, **parts):
    """Writes a manifest with one kernel and one launch, and returns its path."""
    usual = {"entry": "k", "kernel": "", "arguments": "out x", "rest": ""}
    usual |= {"grid": 1, "block": 32, "shared": 0}
    write(directory / "k.cu", source)
    return write(directory / "small.yaml", MANIFEST.format(**(usual | parts)))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def keys(result):
    return [bundle["key"] for bundle in result["bundles"]]


def digests(result):
    return [bundle["digest"] for bundle in result["bundles"]]


def use_scripted_nvrtc(megaaot, script=""):
    """Points the command at a toolkit that holds scripted_nvrtc.c, and returns its directory."""
    toolkit = megaaot.directory / "toolkit"
    (toolkit / "lib").mkdir(parents=True)
    shutil.copy(megaaot.top / "tests/command/libscripted_nvrtc.so", toolkit / "lib/libnvrtc.so.13")
    megaaot.env |= {
        "REAL_NVRTC": (Path(megaaot.env["MEGAAOT_TOOLKIT"]) / "lib/libnvrtc.so.13").resolve(),
        "MEGAAOT_TOOLKIT": toolkit,
        "NVRTC_SCRIPT": script,
        "NVRTC_COUNTER": toolkit / "compiles",
    }
    return toolkit
