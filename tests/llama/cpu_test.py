"""examples/llama on the fake driver, which runs the kernels' own source on the CPU."""

import json
import os
import subprocess

import pytest
from llama_cases import *  # noqa: F403
from llama_cases import BUNDLES, TOP

from tests.kernels import on_cpu


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kernels")
    words = [f"{TOP}/tools/command/megaaot", "inspect", "--json", f"--shared={BUNDLES}/shared"]
    env = os.environ | {"MEGAAOT_CACHE": str(directory / "cache")}
    (bundle,) = json.loads(subprocess.check_output([*words, f"{BUNDLES}/one.lock"], env=env))[
        "bundles"
    ]
    library = on_cpu.library_of([one["symbol"] for one in bundle["kernels"]], directory)
    return {"LD_LIBRARY_PATH": f"{TOP}/tests/fake", "FAKE_CUDA_KERNELS": library}
