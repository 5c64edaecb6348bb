"""On a machine with no driver, such as a login node, megaaot and PyTorch for CUDA still import."""

import ctypes.util
import os
import subprocess
import sys

import pytest

SCRIPT = """
import megaaot, megaaot.torch
from megaaot.torch._engine import watching

assert "libcupti" in open("/proc/self/maps").read()
try:
    watching.check_can_record()
except megaaot.MachineError as error:
    print(error)
"""


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_the_import_works_and_a_recording_would_say_what_is_missing(recorder_env):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | recorder_env,
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("cannot record: there is no NVIDIA driver here")
