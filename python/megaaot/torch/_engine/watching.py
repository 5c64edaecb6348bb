"""Readies the process for recording, before any GPU work, and says whether it can record.

The library must watch CUDA's modules as they load. Only then can their kernels be recorded.
"""

# PyTorch loads its own CUPTI, which must be the one that is used.
import torch  # noqa: F401

from megaaot._errors import Error, MachineError
from megaaot._native.library import library
from megaaot.torch._compat import graphs
from megaaot.torch._settings import is_disabled, miss_policy

_why_not_watching: str | None = None


def start_watching() -> None:
    """Keeps a failure for `check_can_record`, since it matters only if a step misses."""
    global _why_not_watching
    if is_disabled():
        return
    # Also where nothing is recorded, so that all of a job's processes have one environment.
    graphs.keep_blas_workspaces()
    if miss_policy() != "record":
        return
    try:
        library().megaaot_watch_modules()
    except Error as error:
        _why_not_watching = str(error)


def stop_watching() -> None:
    """Frees CUPTI for torch.profiler. Afterwards steps can be loaded, but not recorded."""
    if not is_disabled():
        library().megaaot_stop_watching()


def check_can_record() -> None:
    if cause := graphs.allocator_fault() or _why_not_watching:
        raise MachineError(f"cannot record: {cause}")
