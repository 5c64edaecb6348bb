import importlib

import pytest


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    """The package, on the simulated GPU, in the tests' own process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEGAAOT_CACHE", str(tmp_path_factory.mktemp("cache")))
        importlib.import_module("simulated_gpu").install()
        yield importlib.import_module("megaaot")
