"""The golden caches of format 1 open whole. Never make them again: add others beside them.

`inspect.jsonl` is what `inspect --json` said of each bundle when it was made.
"""

import json
import os
import shutil

import pytest

from tests.gpu.mesh import check_mesh
from tests.gpu.ranks import run_ranks

LOCKS = ["layers.lock", "recorded.lock"]


@pytest.fixture
def golden(megaaot):
    shutil.copytree(
        megaaot.top / "tests/promises/golden",
        megaaot.directory,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    megaaot.env |= {"MEGAAOT_TRUSTED_KEYS": "golden.key.pub", "MEGAAOT_TOOLKIT": "absent"}
    return megaaot


def cut_down(value, like):
    """Without the members that later versions have added."""
    if isinstance(value, dict) and isinstance(like, dict):
        return {name: cut_down(value[name], like[name]) for name in like if name in value}
    if isinstance(value, list) and isinstance(like, list):
        return [cut_down(*pair) for pair in zip(value, like, strict=True)]
    return value


@pytest.mark.parametrize("tier", ["--cache=local", "--shared=shared"])
def test_each_bundle_is_what_it_was(golden, tier):
    expected = map(json.loads, (golden.directory / "inspect.jsonl").read_text().splitlines())
    for lock, then in zip(LOCKS, expected, strict=True):
        assert cut_down(golden.json("inspect", lock, tier), then) == then
    assert {event["name"] for event in golden.events()} == {"aot_cache_hit"}


def test_both_tiers_verify_and_keep_their_signatures_and_pins(golden):
    tiers = ["--cache=local", "--shared=shared"]
    checked = golden.json("cache", "verify", *tiers)["tiers"]
    assert [(tier["checked"], tier["problems"]) for tier in checked] == [(2, [])] * 2
    signer = (golden.directory / "golden.key.pub").read_text().split()[0]
    for tier in golden.json("cache", "list", *tiers)["tiers"]:
        listed = [
            (bundle["name"], bundle["pinned"], bundle["signer"]) for bundle in tier["bundles"]
        ]
        assert listed == [("layers", True, signer), ("recorded", False, signer)]


@pytest.mark.parametrize("folder", ["reads", "stops"])
def test_a_later_addition_is_still_in_its_bundle_in_both_tiers(golden, folder):
    """Verifying also checks the indexes of read lists."""
    tiers = [f"--cache={folder}/local", f"--shared={folder}/shared"]
    golden.env["MEGAAOT_TRUSTED_KEYS"] = f"{folder}/golden.key.pub"
    checked = golden.json("cache", "verify", *tiers)["tiers"]
    assert [(tier["checked"], tier["problems"]) for tier in checked] == [(1, [])] * 2
    then = json.loads((golden.directory / folder / "inspect.json").read_text())
    for tier in tiers:
        assert cut_down(golden.json("inspect", f"{folder}/recorded.lock", tier), then) == then


@pytest.mark.parametrize("tier", ["--cache=mesh/local", "--shared=mesh/shared"])
def test_the_bundles_of_a_mesh_still_run_on_four_ranks(golden, tier):
    golden.env["MEGAAOT_TRUSTED_KEYS"] = "mesh/golden.key.pub"
    then = json.loads((golden.directory / "mesh/inspect.json").read_text())
    assert cut_down(golden.json("inspect", "mesh/mesh.lock", tier), then) == then
    golden.env["LD_LIBRARY_PATH"] = str(golden.top / "tests/fake")
    check_mesh(run_ranks, golden, "mesh/mesh.lock", tier)


def test_the_database_takes_new_entries_and_keeps_its_own(golden, regression):
    env = {"MEGAAOT_TRUSTED_KEYS": None, "MEGAAOT_TOOLKIT": os.environ["MEGAAOT_TOOLKIT"]}
    golden("build", regression, "--cache=local", env=env)
    fetched = golden.json("fetch", *LOCKS, "--cache=local")["bundles"]
    assert [bundle["status"] for bundle in fetched] == ["cached"] * 2
    golden("cache", "verify", "--cache=local", env=env)
