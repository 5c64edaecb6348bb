import ctypes
import os

import pytest


def why_no_gpu():
    try:
        result = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError as error:
        return f"there is no NVIDIA driver ({error})"
    return f"the driver finds no GPU (error {result})" if result else None


@pytest.fixture(autouse=True, scope="session")
def needs_gpu():
    reason = why_no_gpu()
    if reason:
        assert "MEGAAOT_TEST_NEEDS_GPU" not in os.environ, reason
        pytest.skip(reason)
