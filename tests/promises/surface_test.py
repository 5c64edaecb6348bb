"""The product has all that promises.txt lists, and nothing else."""

import pytest

from tests.conftest import Command
from tests.promises import surface


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return surface.survey(Command(tmp_path_factory.mktemp("survey")))


def test_nothing_has_gone(found):
    gone = "\n".join(sorted(surface.promised() - found))
    assert not gone, f"users may depend on these (docs/reference/promises.md):\n{gone}"


def test_all_that_is_new_has_been_promised(found):
    new = "\n".join(sorted(found - surface.promised()))
    assert not new, f"if these are to stay, run `./dev bazel run //tests/promises:update`:\n{new}"
