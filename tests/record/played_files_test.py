"""What the programs under `megaaot record --ranks` may do to files. The trainer is a script of the
shell's, which marks itself as spoiled as megaaot.torch would."""

import os
import signal
import sys

import pytest

SPOIL, TRAIN = "mkdir /proc/megaaot/spoil", "mkdir /proc/megaaot/train"
OLD = ["real/weights", "real/shards/0", "real/log", "kernels/old"]


@pytest.fixture
def play(megaaot):
    """Runs the lines as each of two ranks, and returns what they printed to stderr."""
    for name in OLD:
        (file := megaaot.directory / name).parent.mkdir(exist_ok=True, parents=True)
        file.write_text("real")
    (megaaot.directory / "latest").symlink_to("real/weights")
    (megaaot.directory / "temporary").mkdir()

    def run(*lines, code=2):
        """A trainer that has run to its end with no step makes the command exit with 2."""
        env = {"TRITON_CACHE_DIR": megaaot.directory / "kernels"}
        env["TMPDIR"] = megaaot.directory / "temporary"
        words = "record", "--ranks=2", "--", "sh", "-ec", "\n".join(lines)
        return megaaot(*words, env=env, code=code).stderr

    return run


def contents(megaaot, top):
    top = megaaot.directory / top
    return {str(one.relative_to(top)): one.read_text() for one in top.rglob("*") if one.is_file()}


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
        "touch -c real/weights; rm real/weights",
        "printf '' >> real/log; rm real/log",
        in_c('fopen64(b"real/weights", b"r+")'),
        in_c('creat(b"real/weights", 0o600)'),
        in_c('__open_2(b"real/weights", 1)'),
        # These go around libc's functions, as a program in Go does: open, unlink and openat2. The
        # last fails with no message, so an `rm` follows it to give one.
        in_c('syscall(2, b"real/weights", 0o1001)'),
        in_c('syscall(87, b"real/weights")'),
        in_c('syscall(437, -100, b"real/weights", (ctypes.c_long * 3)(0o1001), ctypes.c_long(24))')
        + " || rm real/weights",
        "env -i rm real/weights",
        "setsid -w rm real/weights",
    ],
)
def test_a_spoiled_rank_changes_no_old_file(megaaot, play, change):
    assert "give it an empty directory for its output" in play(SPOIL, change, code=1)
    assert [(megaaot.directory / name).read_text() for name in OLD] == ["real"] * len(OLD)


def test_an_old_file_stays_the_real_jobs_whatever_its_time(megaaot, play):
    os.utime(megaaot.directory / "real/log", (2**32, 2**32))
    before = "printf R 1<> real/weights; touch real/weights"
    play(f"test $RANK = 1 || {{ {before}; }}", SPOIL, "! rm real/log", "! rm real/weights")
    assert contents(megaaot, "real") == {"shards/0": "real", "log": "real", "weights": "Real"}


def test_a_rank_writes_freely_until_one_is_spoiled(megaaot, play):
    play("echo $RANK > real/shards/0", "echo $RANK > real/new", "rm -f real/log", SPOIL)
    assert contents(megaaot, "real") == {"shards/0": "1\n", "new": "1\n", "weights": "real"}
    assert "It would change" in play("test $RANK = 0 || rm real/weights", SPOIL, code=1)
    assert (megaaot.directory / "real/weights").exists()


def test_a_rank_may_remove_what_ranks_have_made(megaaot, play):
    copies = "cp -p real/weights real/copy", "ln -s copy real/link", "mktemp real/temporary.XXX"
    printed = play(SPOIL, *copies, "sed -i s/r/R/ real/copy", "rm real/copy real/link real/temp*")
    assert "no peers" not in printed and "would change" not in printed
    assert contents(megaaot, "real").keys() == {"weights", "shards/0", "log"}


def test_a_file_that_is_moved_into_a_directory_is_set_aside_alone(megaaot, play):
    assert "would change" not in play(SPOIL, TRAIN, "printf $RANK > new", "mv new real")
    old = dict.fromkeys(["weights", "shards/0", "log"], "real")
    assert contents(megaaot, "real") == old | {".new.played1": "0", ".new.played2": "1"}


def test_a_cache_that_holds_the_jobs_directory_is_no_excuse(megaaot, play):
    lines = SPOIL, "TRITON_CACHE_DIR=$PWD cp real/log real/weights"
    assert "It would change" in play(*lines, code=1)


def test_the_jobs_own_log_is_left_alone(megaaot, play):
    assert "no peers" not in play("exec 2>> real/log", SPOIL, "printf $RANK > /dev/stderr")
    assert contents(megaaot, "real")["log"] == "1"


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_an_interrupted_command_ends_its_trainer_and_sets_its_files_aside(megaaot, play, name):
    lines = SPOIL, "printf $RANK > real/new", f"kill -{name} $PPID", "exec sleep 60"
    number = getattr(signal, f"SIG{name}")
    # A test that is run in the background starts with some signals ignored.
    former = signal.signal(number, signal.SIG_DFL)
    try:
        play(*lines, code=-number)
    finally:
        signal.signal(number, former)
    assert contents(megaaot, "real").keys() == {"weights", "shards/0", "log", ".new.played1"}
    assert not os.listdir(megaaot.directory / "temporary")


def test_a_spoiled_rank_adds_to_logs_and_replaces_what_is_in_caches(megaaot, play):
    lines = "printf $RANK >> real/log", "printf $RANK > kernels/new", "cp kernels/new kernels/old"
    assert "no peers" not in play(SPOIL, *lines, "echo > /dev/null")
    assert contents(megaaot, "real")["log"] == "real01"
    assert contents(megaaot, "kernels") == {"new": "1", "old": "1"}


@pytest.mark.parametrize(("end", "code"), [("true", 2), ("test $RANK = 0", 1)])
def test_what_spoiled_ranks_have_made_is_set_aside(megaaot, play, end, code):
    printed = play(
        "cd real; test $RANK = 0 || test -f step-2/part/0; test ! -e late",
        "printf early > rewritten; printf early >> early",
        SPOIL,
        "printf late > rewritten; printf late >> early",
        "mkdir -p step-2/part step-3; printf $RANK > step-2/part/$RANK",
        "mkdir making; printf made > making/0; mv making final$RANK",
        "printf flat > flat.h5; ln -sf flat.h5 last",
        TRAIN,
        "mkdir late; printf $RANK > late/0",
        end,
        code=code,
    )
    assert "real/flat.h5, so it is now .flat.h5.played1" in printed
    assert contents(megaaot, "real") == {
        **dict.fromkeys(["weights", "shards/0", "log"], "real"),
        "early": "earlylate" * 2,
        ".rewritten.played1": "late",
        ".step-2.played1/part/0": "0",
        ".step-2.played1/part/1": "1",
        ".final0.played1/0": "made",
        ".final1.played1/0": "made",
        ".flat.h5.played1": "flat",
        ".late.played1/0": "0",
        ".late.played2/0": "1",
    }
    shown = sorted(name for name in os.listdir(megaaot.directory / "real") if name[0] != ".")
    assert shown == ["early", "log", "shards", "weights"]


def test_a_killed_commands_files_are_set_aside(megaaot, play):
    lines = SPOIL, "printf 0 > real/early", TRAIN, "printf 1 > real/late", "kill -KILL $PPID"
    play(*lines, "sleep 60", "printf 2 > real/last", code=-signal.SIGKILL)
    old = dict.fromkeys(["weights", "shards/0", "log"], "real")
    assert contents(megaaot, "real") == old | {".early.played1": "0", ".late.played1": "1"}
    assert not os.listdir(megaaot.directory / "temporary")


def test_what_a_rank_leaves_running_may_finish_or_is_ended(megaaot, play):
    play(SPOIL, "test $RANK = 1 || exit 0", "(sleep 0.1; printf 0 > new; sleep 60; : > last) &")
    assert (megaaot.directory / ".new.played1").read_text() == "0"
    assert not list(megaaot.directory.glob("*last*"))


def test_a_trainer_can_be_suspended_and_gets_its_signals(megaaot, play):
    resume = "(sleep 0.2; printf a >> order; while kill -CONT $$; do sleep 0.1; done) &"
    play("trap 'printf c >> order' USR1", resume, "kill -STOP $$; printf b >> order; kill -USR1 $$")
    assert (megaaot.directory / "order").read_text() == "abc" * 2


MAPPING = """
import ctypes, os
file = os.open("real/weights", os.O_RDWR)
ctypes.CDLL(None).mmap(None, ctypes.c_long(4), 3, 1, file, ctypes.c_long(0))
os.close(file)
os.mkdir("/proc/megaaot/spoil")
"""


@pytest.mark.parametrize(
    "holding",
    [f"exec 3<> real/weights; {SPOIL} 3>&-", f"{sys.executable} -Ic '{MAPPING}'"],
    ids=["in another process", "in a mapping"],
)
def test_no_rank_is_spoiled_with_an_old_file_open_for_writing(play, holding):
    printed = play(f'{holding} || ! cat "$MEGAAOT_PLAYED_RANK/reason" >&2', "false", code=1)
    assert "real/weights open for writing" in printed


def test_a_cache_of_downloads_is_only_added_to(megaaot, play):
    lines = "export HF_HUB_CACHE=real/shards", SPOIL, "cp real/log real/shards/new$RANK"
    play(*lines, "! rm real/shards/0", "test -f real/shards/0")
    assert contents(megaaot, "real/shards").keys() == {"0", "new0", "new1"}


def test_megaaots_caches_may_share_the_jobs_directory(megaaot, play):
    bundle = f"v1/step/{'0a' * 16}.mdb"
    lines = "export MEGAAOT_CACHE=real MEGAAOT_SHARED=other:real", "mkdir -p real/v1/step", SPOIL
    copies = (f"cp real/log real/{name}" for name in ("data.mdb", bundle, "v1/weights"))
    play(*lines, *copies, "! rm real/weights", "test -f real/weights")
    old = {"weights", "shards/0", "log"}
    assert contents(megaaot, "real").keys() == old | {"data.mdb", bundle, "v1/.weights.played1"}


def test_events_stay_where_their_settings_put_them(megaaot, play):
    settings = "export MEGAAOT_EVENTS=real/%r.%%.jsonl MEGAAOT_EVENT_FILES=real/of%p"
    names = "7.%.jsonl", f"of12/{'0a' * 16}.key", "x.%.jsonl"
    copies = (f"cp real/log real/{name}" for name in names)
    play(settings, SPOIL, "mkdir -p real/of12", *copies)
    old = {"weights", "shards/0", "log"}
    assert contents(megaaot, "real").keys() == old | {*names[:2], ".x.%.jsonl.played1"}


def test_a_command_that_is_traced_already_says_so(megaaot, play):
    nested = '"$MEGAAOT_COMMAND" record --ranks=2 -- touch real/new'
    assert "run it under no debugger or strace" in play(nested, code=1)
    assert "new" not in contents(megaaot, "real")


def test_a_trainer_that_isnt_there_is_named(megaaot):
    assert "cannot run absent" in megaaot("record", "--ranks=2", "--", "absent", code=2).stderr
