"""Tests that a step never trains on a stale recording, on a GPU and on the simulated one.

Each needs the fixture `workers`. The trainers are in `changes`.
"""

import random
import re

import pytest
from changes import trainers
from changes.kind import COMPILED, EAGER
from changes.runner import Runner

SEED = 7


def in_ways(kinds, takes_all=False):
    """Parametrizes a test. Of a kind that makes sense in all four ways, the seed picks two: one
    eager and one compiled, of which one is in an installed package."""
    cases = []
    for kind in kinds:
        ways = kind.ways
        if len(ways) == 4 and not takes_all:
            pick = random.Random(f"{SEED} {kind.name}").randrange(2)
            ways = EAGER[pick], COMPILED[1 - pick]
        cases += [(kind, way) for way in ways]
    return pytest.mark.parametrize(("kind", "way"), cases, ids=str)


@pytest.fixture
def run(workers, tmp_path, kind, way):
    if kind.needs_gpu and workers.device != "cuda":
        pytest.skip("PyTorch has this switch only with CUDA")
    return Runner(workers, tmp_path, kind, way)


def check_trains_as(report, plain):
    assert report.error is None, report.message
    assert all(report.keys)
    assert report.losses == pytest.approx(plain.losses, rel=1e-4)


def check_raises(report, error, names):
    assert report.error == error, report.message or f"it trained on, with the keys {report.keys}"
    assert not report.losses
    assert re.search(names, report.message), report.message


def last_work(report):
    """What the last step dispatched. The first also makes the optimizer's state."""
    return report.operators[-1], report.switch


def check_harmful(run, kind, way):
    """Variant a hits in a new process, so that the miss of b is due to the change alone."""
    before, after = run.plain("a", changes=True), run.plain("b")
    assert last_work(before) != last_work(after), "the change has no effect, so it tests nothing"
    # Dynamo doesn't notice every change, and then the plain step goes on as it was too.
    matters_mid_run = kind.change and last_work(before.changed) != last_work(before)
    assert matters_mid_run or way.is_compiled or not kind.change
    first = run.first()
    if first.error and kind.may_refuse:
        check_raises(first, "UsageError", kind.may_refuse)
        return
    check_trains_as(first, before)
    check_raises(run.later("b"), "MissError", kind.names)
    again = run.later("a", changes=matters_mid_run)
    check_trains_as(again, before)
    if matters_mid_run:
        check_raises(again.changed, "MissError", kind.names)


@in_ways(trainers.SAME)
def test_a_job_trains_as_the_plain_one_does_whatever_ran_before(run, kind):
    first = run.first()
    if first.error and kind.may_refuse:
        check_raises(first, "UsageError", kind.may_refuse)
        return
    check_trains_as(first, run.plain("a"))
    check_trains_as(run.later("b", on_miss="record"), run.plain("b"))
