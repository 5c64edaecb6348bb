"""`megaaot record`, with a trainer that loads prebuilt bundles on the fake driver."""

import json
import os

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
