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


# Ranks are in a mesh of 4 x 2, and the last row has a smaller batch. Each notes what it is told.
PLAYED = """
echo $RANK/$WORLD_SIZE/$LOCAL_RANK >> played
printf '1\\n2\\n8\\n' >> "$MEGAAOT_PLAYED_RANK/strides"
test $RANK != "$FAILING_RANK"
batch=$(( RANK < 6 ? 1797 : 256 ))
export ASAN_OPTIONS=detect_leaks=0  # LeakSanitizer can't run in a traced process
for again in 1 2; do "$MEGAAOT_COMMAND" run "$0" --set=batch=$batch --steps=0; done
"""


@pytest.fixture
def record_ranks(megaaot, trainer):
    """Returns the command's outcome, and the ranks in the order in which it played them."""
    temporary, log = megaaot.directory / "temporary", megaaot.directory / "played"
    temporary.mkdir()

    def record(*options, code=0, failing=""):
        words = ["--", "sh", "-ec", PLAYED, f"{BUNDLES}/regression.lock"]
        env = {"TMPDIR": temporary, "FAILING_RANK": failing, "RANK": 3, "WORLD_SIZE": 4}
        outcome = megaaot("record", "--ranks=8", *options, *words, env=env, code=code)
        places = [line.split("/") for line in log.read_text().split()]
        log.unlink()
        assert {(size, local) for _, size, local in places} == {("8", "0")}
        assert not list(temporary.iterdir())
        return outcome, [int(rank) for rank, _, _ in places]

    return record


def test_each_kind_of_rank_is_played_and_locked(megaaot, record_ranks):
    outcome, played = record_ranks("--json", "--shared=shared")
    assert played[0] == 0
    assert len(set(played)) == len(played) < 8
    ranks = json.loads(outcome.stdout)["ranks"]
    assert [(one["rank"], one["bundles"]) for one in ranks] == [(rank, 1) for rank in played]
    fetched = megaaot.json("fetch", "regression.lock", "--cache=node", "--shared=shared")
    assert sorted(bundle["dims"]["batch"] for bundle in fetched["bundles"]) == [256, 1797]
    assert f"The other {8 - len(played)} of the 8 ranks" in record_ranks()[0].stdout


def test_every_rank_can_be_played(record_ranks):
    outcome, played = record_ranks("--every-rank")
    assert played == list(range(8))
    assert "rank 7: 1 bundle," in outcome.stdout
    assert "The other" not in outcome.stdout


def test_a_rank_that_fails_is_named_and_no_lock_is_written(megaaot, record_ranks):
    outcome, played = record_ranks(failing="7", code=1)
    assert played[-1] == 7
    assert "rank 7: sh ended with code 1" in outcome.stderr
    assert not (megaaot.directory / "regression.lock").exists()


def test_no_rank_is_played_unless_that_is_asked_for(megaaot):
    words = ["--", "sh", "-c", "echo played=$MEGAAOT_PLAYED_RANK"]
    assert megaaot("record", *words, env={"MEGAAOT_PLAYED_RANK": "x"}, code=2).stdout == "played=\n"
    assert "needs --ranks" in megaaot("record", "--every-rank", *words, code=2).stderr
    assert "--ranks" in megaaot("record", "--ranks=0", *words, code=2).stderr
