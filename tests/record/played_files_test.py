"""What the programs under `megaaot record --ranks` may do to files. The trainer is a script of the
shell's, which marks itself as spoiled as megaaot.torch would."""

import os
import sys

import pytest

SPOIL = 'touch "$MEGAAOT_PLAYED_RANK/spoiled"'
OLD = ["real/weights", "real/shards/0", "real/log", "kernels/old"]


@pytest.fixture
def play(megaaot):
    """Runs the lines as each of two ranks, and returns what they printed to stderr."""
    for name in OLD:
        (file := megaaot.directory / name).parent.mkdir(exist_ok=True, parents=True)
        file.write_text("real")
        os.utime(file, (0, 0))
    (megaaot.directory / "latest").symlink_to("real/weights")

    def run(*lines, code=2):
        """A trainer that has run to its end with no step makes the command exit with 2."""
        env = {"TRITON_CACHE_DIR": megaaot.directory / "kernels"}
        words = "record", "--ranks=2", "--", "sh", "-ec", "\n".join(lines)
        return megaaot(*words, env=env, code=code).stderr

    return run


def contents(megaaot, top="."):
    """Of each file, by its path, which is cut short after the word "played"."""
    files = (one for one in (megaaot.directory / top).rglob("*") if one.is_file())
    found = {}
    for file in files:
        parts = file.relative_to(megaaot.directory / top).parts
        found["/".join("".join(one.partition("played")[:2]) for one in parts)] = file.read_text()
    return found


def in_c(call):
    code = f"import ctypes; exit(ctypes.CDLL(None).{call} in (0, -1))"
    return f"{sys.executable} -Ic '{code}'"


@pytest.mark.parametrize(
    "change",
    [
        "echo mine > real/weights",
        "echo mine > latest",
        "cd real/shards; echo mine 1<> ../weights",
        "echo mine > new; cp new real/weights",
        "echo mine > new; mv -f new real/weights",
        "mv real older",
        "mv real/ older",
        "rm real/weights",
        "rm -r real/shards",
        "sed -i s/real/mine/ real/weights",
        "echo mine | tee real/weights",
        "truncate -s 0 real/weights",
        "ln real/weights twin; echo mine > twin",
        "touch real/weights; rm real/weights",
        "printf '' >> real/log; rm real/log",
        in_c('fopen64(b"real/weights", b"r+")'),
        in_c('creat(b"real/weights", 0o600)'),
        in_c('__open_2(b"real/weights", 1)'),
    ],
)
def test_a_spoiled_rank_changes_no_old_file(megaaot, play, change):
    assert "give it an empty directory for its output" in play(SPOIL, change, code=1)
    assert [(megaaot.directory / name).read_text() for name in OLD] == ["real"] * len(OLD)


def test_each_rank_writes_freely_until_it_is_spoiled(megaaot, play):
    play("echo $RANK > real/shards/0", "echo $RANK > real/new", "rm -f real/log", SPOIL)
    assert contents(megaaot, "real") == {"shards/0": "1\n", "new": "1\n", "weights": "real"}


def test_a_spoiled_rank_adds_to_logs_and_replaces_what_is_in_caches(megaaot, play):
    lines = "printf $RANK >> real/log", "printf $RANK > kernels/new", "cp kernels/new kernels/old"
    assert "no peers" not in play(SPOIL, *lines, "echo > /dev/null")
    assert contents(megaaot, "real")["log"] == "real01"
    assert contents(megaaot, "kernels") == {"new": "1", "old": "1"}


@pytest.mark.parametrize(("end", "code"), [("true", 2), ("test $RANK = 0", 1)])
def test_what_spoiled_ranks_have_made_is_set_aside_after_the_last(megaaot, play, end, code):
    printed = play(
        "cd real; test $RANK = 0 || test -f step-2/part/0",
        "printf early > rewritten; printf early >> early",
        SPOIL,
        "printf late > rewritten; printf late >> early",
        "mkdir -p step-2/part step-3; printf $RANK > step-2/part/$RANK",
        "mkdir making; printf made > making/0; mv making final$RANK",
        "printf flat > flat.h5; ln -sf flat.h5 last",
        end,
        code=code,
    )
    assert "real/flat.h5, so it is now .flat.h5.played." in printed
    assert contents(megaaot, "real") == {
        **dict.fromkeys(["weights", "shards/0", "log"], "real"),
        "early": "earlylate" * 2,
        ".rewritten.played": "late",
        ".step-2.played/part/0": "0",
        ".step-2.played/part/1": "1",
        ".final0.played/0": "made",
        ".final1.played/0": "made",
        ".flat.h5.played": "flat",
    }
    shown = sorted(name for name in os.listdir(megaaot.directory / "real") if name[0] != ".")
    assert shown == ["early", "log", "shards", "weights"]


def test_a_temporary_directory_that_cant_be_preloaded_from_is_named(megaaot):
    (folder := megaaot.directory / "my files").mkdir()
    outcome = megaaot("record", "--ranks=2", "--", "true", env={"TMPDIR": folder}, code=5)
    assert "set TMPDIR to a path with no space" in outcome.stderr and not os.listdir(folder)
