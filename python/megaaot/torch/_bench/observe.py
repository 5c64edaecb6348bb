"""Asks the machine and PyTorch for the facts that a receipt reports as observed."""

import collections
import ctypes
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megaaot._native import history
from megaaot._native.declarations import megaaot_receipt
from megaaot.torch import _compat
from megaaot.torch._engine.watching import stop_watching

# Each is opened at its first use.
_COMPILER_LIBRARIES = {"driver": "libnvidia-ptxjitcompiler.", "nvrtc": "libnvrtc-builtins."}


def compile_counts() -> collections.Counter[str]:
    """A number for each compiler, which grows when that one is used."""
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    counts = {name: int(library in mapped) for name, library in _COMPILER_LIBRARIES.items()}
    counts["recorder"] = history.last_recording()
    return collections.Counter(counts | _compat.compile_counts())


def memory_in_use(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def describe_gpu(device: torch.device, receipt: megaaot_receipt) -> None:
    properties, cuda = torch.cuda.get_device_properties(device), ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    receipt.gpu_name, receipt.gpu_memory_bytes = properties.name.encode(), properties.total_memory
    receipt.multiprocessors, receipt.cuda = properties.multi_processor_count, cuda.value


class Trace(NamedTuple):
    """`kernels` has a name for each one that ran."""

    graphs: str | None
    kernels: list[str]


def read_trace(events: list[dict[str, Any]]) -> Trace:
    """Works out the graph mode from the profiler's events.

    Each kernel has the number of the call that launched it, so a graph's kernels share a number.
    """
    kernels = [(e["name"], e["args"]["correlation"]) for e in events if e.get("cat") == "kernel"]
    sizes = collections.Counter(call for _, call in kernels)
    graphs = {call for call, size in sizes.items() if size > 1}
    graphs |= sizes.keys() & {
        event["args"]["correlation"]
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver") and "GraphLaunch" in event["name"]
    }
    # PyTorch writes a graph's random seed, and a step its rate, with a fill before the launch.
    has_others = any(call not in graphs and "FillFunctor" not in name for name, call in kernels)
    if not graphs:
        mode = "off" if kernels else None
    else:
        mode = "partial" if has_others else "whole" if len(graphs) == 1 else "block"
    return Trace(mode, [name for name, _ in kernels])


def trace(step: Callable[[], object], device: torch.device) -> Trace:
    """Runs one step under the profiler, which takes CUPTI from the recorder for good."""
    stop_watching()
    with torch.profiler.profile(acc_events=True) as profile:
        step()
        torch.cuda.synchronize(device)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.json")
        profile.export_chrome_trace(str(file))
        return read_trace(json.loads(file.read_text(errors="replace"))["traceEvents"])
