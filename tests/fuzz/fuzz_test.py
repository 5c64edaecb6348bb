"""Runs each target briefly under libFuzzer, with the same mutants every time."""

import re
import subprocess
from pathlib import Path

import pytest

TOP = Path.cwd()
FUZZ = TOP / "tests/fuzz/fuzz"
# Compared values include addresses, and reloading goes by the clock: both differ between runs.
REPEATABLY = ["-seed=1", "-use_cmp=0", "-reload=0"]
# One change to each mutant, since most changes spoil an input.
BRIEFLY = ["-runs=2000", "-mutate_depth=1"]


def fuzz(directory, *arguments):
    """Runs in `directory`, so that the paths which the parsers see are always the same."""
    directory.mkdir()
    for folder in ("examples", "tests"):
        (directory / folder).symlink_to(TOP / folder)
    done = subprocess.run([FUZZ, *arguments], cwd=directory, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-8000:]
    return done.stdout.decode()


@pytest.mark.parametrize("target", subprocess.check_output([FUZZ, "--list"], text=True).split())
def test_a_target_survives_its_mutants(tmp_path, target):
    said = fuzz(tmp_path / "a", f"--target={target}", "corpus", *BRIEFLY, *REPEATABLY)
    seeds_taken, seeds, taken, mutants = map(int, re.findall(r"\d+", said))
    # Or else the target has stopped reaching its parser, or has stopped being refused by it.
    assert 2 * seeds_taken > seeds
    assert 10 < taken < mutants
    assert len(list((tmp_path / "a/corpus").iterdir())) > seeds, "coverage keeps some mutants"


def test_a_short_run_is_the_same_every_time(tmp_path):
    for name in "ab":
        fuzz(tmp_path / name, "--target=expression", "corpus", *BRIEFLY, *REPEATABLY)
    first, second = ({f.name for f in (tmp_path / name / "corpus").iterdir()} for name in "ab")
    assert first == second


def test_keeping_only_what_was_taken_gets_more_mutants_through(tmp_path):
    def taken(name, *options):
        said = fuzz(tmp_path / name, "--target=key", "corpus", *BRIEFLY, *REPEATABLY, *options)
        return int(re.findall(r"\d+", said)[2])

    assert taken("a", "--only-taken") > taken("b")
