"""`megaaot record`, with a trainer that loads prebuilt bundles on the fake driver."""

import json
import os
import shutil

import pytest

BUNDLES = os.path.abspath("tests/programs/bundles")


@pytest.fixture
def trainer(megaaot):
    megaaot.env["LD_LIBRARY_PATH"] = str(megaaot.top / "tests/fake")
    for name in ("regression", "features"):
        megaaot("fetch", f"{BUNDLES}/{name}.lock", f"--shared={BUNDLES}/shared")

    def loading(*programs):
        loads = [f"{megaaot.program} run {BUNDLES}/{program} --steps=0" for program in programs]
        return ["--", "sh", "-ec", "; ".join(["cd /", *loads])]

    return loading


def test_what_the_trainer_used_is_published_and_locked(megaaot, trainer):
    words = trainer(*["regression.lock --set=batch=1797"] * 2, "features.lock --graph=counting")
    output = megaaot("record", "--json", "--shared=shared", *words).stdout
    results = [json.loads(line) for line in output.splitlines()]
    assert [(one["lock"], len(one["bundles"])) for one in results] == [
        ("regression.lock", 1),
        ("features.lock", 1),
    ]
    fetched = megaaot.json("fetch", "regression.lock", "--cache=node", "--shared=shared")
    assert [bundle["dims"]["batch"] for bundle in fetched["bundles"]] == [1797]


def test_one_lock_file_can_hold_all_of_a_jobs_programs(megaaot, trainer):
    programs = ["regression.lock --set=batch=1797", "features.lock --graph=counting"]
    megaaot("record", "--lock=job.lock", "--shared=shared", *trainer(*programs))
    megaaot("record", "--lock=other.lock", *trainer(*reversed(programs)))
    assert len({(megaaot.directory / name).read_text() for name in ("job.lock", "other.lock")}) == 1

    def fetched(lock, **options):
        found = megaaot.json("fetch", lock, "--cache=node", "--shared=shared", **options)
        return [(bundle["name"], bundle["status"]) for bundle in found["bundles"]]

    shutil.rmtree(megaaot.directory / "shared/v1/regression")
    assert fetched("job.lock", code=3) == [("features", "fetched"), ("regression", "missing")]
    assert fetched("job.lock#features") == [("features", "cached")]
    assert "it has features regression" in megaaot("fetch", "job.lock#feature", code=2).stderr
    assert "means 2 programs; choose one" in megaaot("run", "job.lock", code=2).stderr
    megaaot("run", "job.lock#regression", "--steps=0")


def test_signing_vouches_for_nothing_that_a_cache_already_held(megaaot, trainer, regression):
    megaaot("keygen", "ci.key")
    words = ["record", "--sign=ci.key", "--shared=shared"]
    assert "not signed" in megaaot(*words, *trainer("features.lock"), code=1).stderr
    megaaot("build", regression, "--set=batch=8", "--sign=ci.key", "--lock=built.lock")
    megaaot(*words, "--", megaaot.program, "run", "built.lock", "--steps=0")
    trusted = {"MEGAAOT_TRUSTED_KEYS": "ci.key.pub"}
    megaaot("fetch", "regression.lock", "--cache=node", "--shared=shared", env=trusted)
    assert "--sign" in megaaot("record", "--sign=absent", "--", "true", code=2).stderr


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["sh", "-c", "exit 7"], 1, "ended with code 7, so no lock file is written"),
        (["true"], 2, "true ran no step"),
        (["./absent"], 2, "cannot run ./absent"),
    ],
)
def test_a_trainer_that_records_nothing_writes_no_lock(megaaot, words, code, cause):
    assert cause in megaaot("record", "--lock=x.lock", "--", *words, code=code).stderr
    assert not (megaaot.directory / "x.lock").exists()


def test_recording_is_allowed_whatever_the_environment_says(megaaot):
    env = {"MEGAAOT_ON_MISS": "error", "MEGAAOT_DISABLE": "1"}
    words = ["sh", "-c", "echo $MEGAAOT_ON_MISS-$MEGAAOT_DISABLE"]
    assert megaaot("record", "--", *words, env=env, code=2).stdout == "record-\n"


def test_the_verifier_is_not_for_calling_by_hand(megaaot):
    assert "only for the recorder" in megaaot("replay", code=2).stderr
