"""Keys on a GPU: the trainers of tests/python, CUDA's own switches, and Triton kernels."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("key_cases")
from changes import running, triton_kernels  # noqa: E402
from changes.runner import Workers  # noqa: E402
from key_cases import *  # noqa: E402, F403
from key_cases import check_harmful, check_raises, check_trains_as, in_ways  # noqa: E402


@pytest.fixture(scope="session")
def workers(recorder_env):
    return Workers("cuda", recorder_env)


@in_ways([kind for kind in running.SWITCHES if kind.needs_gpu])
def test_a_switch_that_only_cuda_has_misses_by_name(run, kind, way):
    check_harmful(run, kind, way)


@in_ways(triton_kernels.KINDS)
def test_a_change_to_a_triton_kernel_misses_by_name(run, kind):
    plain = run.plain("a")
    assert run.plain("b").losses != pytest.approx(plain.losses, rel=1e-2)
    check_trains_as(run.first(), plain)
    check_trains_as(run.later("a"), plain)
    check_raises(run.later("b"), "MissError", kind.names)
