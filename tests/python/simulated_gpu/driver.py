"""Opens the fakes of tests/fake in the place of NVIDIA's libraries. It doesn't import PyTorch."""

import ctypes
import functools
import os
import sysconfig
from pathlib import Path

_LIBRARIES = ("libcupti.so.13", "libnccl.so.2")
TOP = Path(__file__).absolute().parents[3]
# In a Bazel test, what is built lies among the sources.
BUILT = Path(os.environ.get("SIMULATED_GPU_BUILT", TOP)).absolute()


@functools.cache
def open_fakes(mode=ctypes.RTLD_LOCAL):
    """Returns the driver."""
    fakes = str(BUILT / "tests/fake")
    os.environ["FAKE_CUDA_HOST_MEMORY"] = "1"
    # The path is for the process that verifies. This one finds what it has opened already.
    paths = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys(filter(None, [fakes, *paths])))
    driver = ctypes.CDLL(f"{fakes}/libcuda.so.1")
    for name in _LIBRARIES:
        ctypes.CDLL(f"{fakes}/{name}", mode)
    return driver


# PyTorch for CUDA needs the real libraries' symbols, and megaaot takes the first that has the name.
# So the fakes must be opened before PyTorch is imported, and the real ones beside them.
for _name in _LIBRARIES:
    for _real in Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/{_name}"):
        open_fakes(ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(_real), ctypes.RTLD_GLOBAL)
