"""The differential test of the key, on the simulated GPU.

It changes one thing, and compares the operators and scalars that the plain step dispatches before
and after. If they differ the step must miss, and if they don't it must hit.

Set ALL_WAYS=1 to run every kind both eager and compiled, both installed and not.
"""

import dataclasses
import functools
import os

import pytest
from changes import harmless, llama, reads, refused, running, unnamed
from changes.kind import OWN
from changes.runner import Workers

pytest.register_assert_rewrite("key_cases")
import key_cases  # noqa: E402
from key_cases import *  # noqa: E402, F403
from key_cases import check_harmful, check_raises, check_trains_as, last_work  # noqa: E402

in_ways = functools.partial(key_cases.in_ways, takes_all="ALL_WAYS" in os.environ)


@pytest.fixture(scope="session")
def workers():
    started = Workers("cpu", {})
    yield started
    started.close()


@in_ways(reads.KINDS + running.KINDS + unnamed.KINDS + llama.HARMFUL)
def test_a_harmful_change_misses_by_name(run, kind, way):
    check_harmful(run, kind, way)


@in_ways(harmless.KINDS + llama.HARMLESS)
def test_a_harmless_change_hits(run, kind):
    before, after = run.plain("a", changes=True), run.plain("b")
    assert last_work(before) == last_work(after), "the change is not harmless"
    first = run.first()
    check_trains_as(first, before)
    later = run.later("b")
    check_trains_as(later, after)
    assert later.keys == first.keys
    if kind.change:
        changed = run.later("a", changes=True).changed
        check_trains_as(changed, before.changed)
        assert changed.keys == first.keys


@in_ways([harmless.NOTHING], takes_all=True)
def test_a_job_in_another_directory_hits(run):
    first, moved = run.first(), run.later("a", folder="elsewhere")
    check_trains_as(moved, first)
    assert moved.keys == first.keys


@in_ways([harmless.SCHEDULER])
def test_a_job_with_a_scheduler_hits_and_follows_it(run):
    first, later = run.first(), run.later("b")
    check_trains_as(later, run.plain("b"))
    assert later.keys == first.keys
    assert later.losses != pytest.approx(first.losses, rel=1e-3)


@in_ways(refused.KINDS)
def test_what_no_key_can_hold_is_refused_by_name_and_line(run, kind):
    report = run.first()
    check_raises(report, "UsageError", kind.names)
    assert f"subject.py:{kind.marked_line()}" in report.message


@in_ways([dataclasses.replace(refused.CLOCK, setup="options['vouch'] = ['time.time']")])
def test_what_the_user_vouches_for_is_recorded_and_hits(run):
    plain = run.plain("a")
    check_trains_as(run.first(), plain)
    check_trains_as(run.later("a"), plain)


@in_ways([dataclasses.replace(refused.CLOCK, setup="options['vouch'] = ['os.urandom']", ways=OWN)])
def test_vouching_for_one_thing_does_not_excuse_another(run, kind):
    check_raises(run.first(), "UsageError", kind.names)
