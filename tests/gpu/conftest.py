import ctypes
import os

import pytest


def pytest_configure(config):
    for marker in (
        "adapter: has that fixture",
        "ranks: keeps several ranks on the GPU for long",
        "alone: needs the GPU to itself",
        "xdist_group: runs in one worker with the rest of its group",
    ):
        config.addinivalue_line("markers", marker)


def pytest_itemcollected(item):
    if "adapter" in item.fixturenames:
        item.add_marker("adapter")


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


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, recorder_env):
    """The package, in the tests' own process."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in recorder_env.items():
            patch.setenv(name, value)
        patch.setenv("MEGAAOT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.syspath_prepend("python")
        import megaaot.torch

        yield megaaot
