"""Steps on the simulated GPU. The shared cases also run on a real one, from tests/gpu."""

import fcntl
import functools
import itertools
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import time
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
    assert "recording" not in miss.stderr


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


def shown_while_recording(adapter, monkeypatch, function, name, columns):
    """What a terminal is sent by two calls of a step, and the error if there is one."""
    screen, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    weight, failure = torch.ones(2, requires_grad=True), None
    step = adapter.torch.step(lambda x: function(x * weight), name=name, state={"weight": weight})
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        try:
            for _ in range(2):
                step(torch.ones(2))
        except adapter.UsageError as error:
            failure = error
        terminal.write("$")
    step.close()
    with open(screen, "rb", buffering=0) as reader:
        return "".join(iter(lambda: reader.read(1).decode(), "$")), failure


def test_a_terminal_shows_each_stage_of_a_recording_and_is_left_blank(adapter, monkeypatch):
    sent, failure = shown_while_recording(adapter, monkeypatch, torch.Tensor.detach, "shown", 100)
    *drawn, blank, rest = sent.split("\r")[1:]
    pattern = r"megaaot: recording 'shown' \(bundle 1\): (\d)/4 [a-z ]+, \d+ s *"
    stages = [re.fullmatch(pattern, line)[1] for line in drawn]
    assert [stage for stage, _ in itertools.groupby(stages)] == list("1234") and not failure
    assert all(len(new) >= len(old.rstrip()) for old, new in itertools.pairwise([*drawn, blank]))
    assert blank.isspace() and rest == ""


def test_the_line_fits_a_narrow_terminal_and_is_erased_before_a_refusal(adapter, monkeypatch):
    sent, failure = shown_while_recording(adapter, monkeypatch, lambda x: x * time.time(), "no", 30)
    assert "time.time" in str(failure)
    assert max(map(len, sent.split("\r"))) == 29 and sent.endswith(f"\r{' ' * 29}\r")


def test_an_upload_of_a_tensor_that_no_lookup_can_find_is_refused(adapter):
    give = itertools.repeat(simulated_gpu.on_host(torch.ones(2))).__next__
    check_refused(
        adapter,
        lambda loss, x: (loss * give()).sum(),
        "uploads what megaaot can't work out",
        vouch=["itertools.repeat"],
    )
