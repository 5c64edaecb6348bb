"""On a machine with no driver, such as a login node, megaaot and PyTorch for CUDA still import."""

import ctypes.util
import importlib.metadata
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


def doctors_finding(recorder, **env):
    checks = recorder.json("doctor", env=env | {"MEGAAOT_PYTHON": sys.executable})["checks"]
    (check,) = [one for one in checks if one["name"] == "pytorch"]
    return f"{check['status']}: {check['detail']} / {check['mend']}"


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_the_doctor_describes_pytorch_and_says_that_the_driver_is_missing(recorder):
    setting = "expandable_segments:True"
    finding = doctors_finding(recorder, PYTORCH_ALLOC_CONF=setting, MEGAAOT_ON_MISS="error")
    assert finding.startswith(f"absent: {importlib.metadata.version('torch')}")
    assert f"allocator: PYTORCH_ALLOC_CONF={setting}, CUPTI: {sys.prefix}/" in finding
    assert "It can't record: there is no NVIDIA driver" in finding


def test_the_doctor_warns_of_an_allocator_that_cannot_record(recorder):
    finding = doctors_finding(recorder, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert finding.startswith("warning: ")
    assert finding.endswith("no pools / take `backend` out of PYTORCH_CUDA_ALLOC_CONF")


def test_each_of_tritons_variables_that_changes_its_code_is_in_the_key(recorder_env):
    script = """
from triton import knobs
from megaaot.torch._key.ambient import _VARIABLES
kinds = map(type, (knobs.language, knobs.nvidia))
print(*{getattr(one, "key", "") for kind in kinds for one in vars(kind).values()} - {*_VARIABLES})
"""
    words = [sys.executable, "-c", script]
    left_out = subprocess.check_output(words, env=os.environ | recorder_env, text=True).split()
    assert set(left_out) == {
        *("TRITON_CUOBJDUMP_PATH", "TRITON_NVDISASM_PATH", "TRITON_LIBCUDA_PATH"),
        *("NVPTX_ENABLE_DUMP", "TRITON_DUMP_PTXAS_LOG"),
    }


def test_the_libdevice_that_inductor_chooses_for_itself_is_known(recorder_env, tmp_path):
    script = """
import os, torch._inductor.runtime.compile_tasks as tasks
from torch._inductor import config
from torch.utils import cpp_extension
from megaaot.torch._compat import is_inductors_own_setting as is_own
cpp_extension.CUDA_HOME, name = os.getcwd(), "TRITON_LIBDEVICE_PATH"
with config.patch(emulate_precision_casts=True):
    tasks._set_triton_libdevice_path()
    print(is_own(name, os.environ[name]), is_own(name, "/opt/libdevice.10.bc"))
print(is_own(name, os.environ[name]))
"""
    (tmp_path / "nvvm/libdevice").mkdir(parents=True)
    (tmp_path / "nvvm/libdevice/libdevice.10.bc").touch()
    words, env = [sys.executable, "-c", script], os.environ | recorder_env
    printed = subprocess.check_output(words, env=env, cwd=tmp_path, text=True)
    assert printed.split() == ["True", "False", "False"]
