import importlib
import os
import types

import pytest

# With another release of PyTorch, which may be one for CUDA, the simulation must come first.
if "SIMULATED_GPU_ALLOCATOR" in os.environ:
    importlib.import_module("simulated_gpu")


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    """The package, on the simulated GPU, in the tests' own process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEGAAOT_CACHE", str(tmp_path_factory.mktemp("cache")))
        importlib.import_module("simulated_gpu").install()
        yield importlib.import_module("megaaot")


@pytest.fixture(scope="session")
def gpu(adapter):
    """What the cases of blocks need to know of it."""
    generator = importlib.import_module("simulated_gpu").install()
    return types.SimpleNamespace(megaaot=adapter, device="cpu", generator=generator)
