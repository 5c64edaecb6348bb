"""Steps on the simulated GPU. The shared cases also run on a real one, from tests/gpu."""

import functools
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import simulated_gpu
import torch

pytest.register_assert_rewrite("argument_cases", "effect_cases", "step_cases")
from argument_cases import *  # noqa: E402, F403
from effect_cases import *  # noqa: E402, F403
from step_cases import *  # noqa: E402, F403
from step_cases import check_refused  # noqa: E402

TRAINER = Path(__file__).with_name("small_trainer.py")


def run_trainer(cache, seed, dropout, **variables):
    env = os.environ | simulated_gpu.environment() | {"MEGAAOT_CACHE": str(cache)} | variables
    return subprocess.run(
        [sys.executable, TRAINER, seed, dropout],
        env=env,
        text=True,
        capture_output=True,
        timeout=120,
    )


def report_of(done):
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Runs the trainer over a cache that one run has filled, and has that run's outcome."""
    run = functools.partial(run_trainer, tmp_path_factory.mktemp("cache"))
    return run, run("1", "0.25", PYTHONHASHSEED="1")


def test_a_miss_records_and_trains_as_the_plain_step_does(recorded):
    run, miss = recorded
    plain = report_of(run("1", "0.25", MEGAAOT_DISABLE="1"))
    assert report_of(miss)["losses"] == pytest.approx(plain["losses"], rel=1e-5)
    assert report_of(miss)["key"] and plain["key"] is None
    assert "called" in miss.stderr


def test_a_new_process_hits_with_its_own_weights_and_never_calls_the_function(recorded):
    run, miss = recorded
    hit = run("2", "0.25", PYTHONHASHSEED="2", MEGAAOT_ON_MISS="error")
    plain = report_of(run("2", "0.25", MEGAAOT_DISABLE="1"))
    assert report_of(hit)["key"] == report_of(miss)["key"]
    assert report_of(hit)["losses"] == pytest.approx(plain["losses"], rel=1e-5)
    assert "called" not in hit.stderr
    assert report_of(miss)["recorders"] and not report_of(hit)["recorders"]


def test_a_change_misses_by_name_and_is_recorded_under_another_key(recorded):
    run, miss = recorded
    error = run("1", "0.5", MEGAAOT_ON_MISS="error").stderr.splitlines()[-1]
    assert "MissError" in error
    assert re.search(r"model\.1.*wanted .*0\.5.*found .*0\.25", error)
    assert report_of(run("1", "0.5"))["key"] not in (None, report_of(miss)["key"])


def test_an_upload_of_a_tensor_that_no_lookup_can_find_is_refused(adapter):
    give = itertools.repeat(simulated_gpu.on_host(torch.ones(2))).__next__
    check_refused(
        adapter,
        lambda loss, x: (loss * give()).sum(),
        "uploads what megaaot can't work out",
        vouch=["itertools.repeat"],
    )
