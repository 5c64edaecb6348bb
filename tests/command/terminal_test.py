"""Help, colour and progress on a terminal, and names that try to take it over."""

import json
import re
import shlex

import pytest
from helpers import small
from terminal import Terminal, commands, options

from tests.promises.recording import record

STYLE = re.compile("\033\\[[0-9;]*m")
# It would set the window's title, clear the screen, return the cursor and turn the text around.
ODD = "a\033]0;x\007\x9b2J\r\u202eé"
ODD_SHOWN = "a\\u001b]0;x\\u0007\\u009b2J\\u000d\\u202eé"


def shown(megaaot, *arguments, columns=80, env=None, **streams):
    env = megaaot.env | {"TERM": "xterm", "NO_COLOR": None} | (env or {})
    with Terminal(
        [megaaot.program, *arguments], env, megaaot.directory, columns, **streams
    ) as terminal:
        return terminal.read()


def test_every_command_has_help_that_fits(megaaot):
    listed = commands(megaaot)
    assert {"build", "cache gc", "doctor", "trace"} <= set(listed)
    for command in listed:
        result = megaaot(*command.split(), "--help")
        assert result.stdout.startswith(f"usage: megaaot {command} ")
        assert (result.stderr, megaaot("help", *command.split()).stdout) == ("", result.stdout)
        text, _, example = result.stdout.partition("\nexample:")
        assert f"megaaot {command}" in example
        assert max(map(len, text.splitlines()[1:])) <= 80
        used = [word for word in shlex.split(example.partition(" -- ")[0]) if word.startswith("--")]
        assert set(used) <= set(options(megaaot, command))
    narrow = STYLE.sub("", shown(megaaot, "--help", columns=50))
    assert max(map(len, narrow.splitlines())) <= 50
    assert narrow.split() == megaaot("--help").stdout.split()


def test_the_group_lists_its_own_commands(megaaot):
    text = megaaot("cache", "--help").stdout
    assert "  cache gc " in text and "  build " not in text
    assert megaaot("cache", code=2).stderr == text + "megaaot: error: name a command\n"


@pytest.mark.parametrize(
    "arguments", ["--help", "build --help", "doctor", "inspect small.lock", "fetch absent"]
)
def test_colour_is_only_for_a_terminal_that_wants_it(megaaot, tmp_path, arguments):
    megaaot("build", small(tmp_path))
    words = arguments.split()
    assert STYLE.search(shown(megaaot, *words, env={"NO_COLOR": ""}))
    assert not STYLE.search(shown(megaaot, *words, env={"NO_COLOR": "0"}))
    assert "\033" not in shown(megaaot, *words, env={"TERM": "dumb"})
    piped = megaaot(*words, env={"TERM": "xterm"}, code=None)
    assert "\033" not in piped.stdout + piped.stderr


def test_progress_never_reaches_a_result(megaaot, tmp_path):
    megaaot("build", small(tmp_path))
    with (tmp_path / "timeline").open("w") as timeline:
        drawn = shown(megaaot, "trace", "events.jsonl", stdout=timeline)
    assert re.fullmatch(r"(\r\[=* *\] read .*events.jsonl\033\[K)+\r\033\[K", drawn)
    assert json.loads((tmp_path / "timeline").read_text())["traceEvents"]
    left_on_screen = re.sub(r"[^\n]*\r\033\[K", "", shown(megaaot, "doctor", "--json"))
    assert json.loads(left_on_screen)["checks"]


@pytest.mark.parametrize(
    "arguments",
    [
        [ODD],
        ["fetch", ODD],
        ["env", f"--cache={ODD}"],
        ["cache", "list", f"--cache={ODD}"],
        ["doctor", f"--shared={ODD}"],
        ["keygen", ODD],
        ["trace", ODD],
    ],
    ids=lambda arguments: arguments[0] if len(arguments) > 1 else "command",
)
def test_an_argument_cannot_steer_the_terminal(megaaot, arguments):
    text = shown(megaaot, *arguments, env={"TERM": "dumb"}, columns=200)
    assert ODD_SHOWN in text
    assert all(character == "\n" or character.isprintable() for character in text)


def test_nor_can_a_bundle(megaaot):
    record(megaaot, ["a", "b"], f"{ODD}\n\udcff")
    text = shown(megaaot, "inspect", "recorded.lock", env={"NO_COLOR": 1})
    assert f"\n  {ODD_SHOWN}\\u000a\\xff  output" in text
    assert f"\ngraph {ODD_SHOWN}\\u000a\\xff: 4 nodes" in text
    (bundle,) = megaaot.json("inspect", "recorded.lock")["bundles"]
    assert bundle["graphs"][0]["name"] == f"{ODD}\n\ufffd"


def test_nor_can_a_source_that_the_compiler_quotes(megaaot, tmp_path):
    source = "#error \033[2Jgone\n"
    text = shown(megaaot, "build", small(tmp_path, source), env={"TERM": "dumb"})
    assert "[2Jgone" in text and "\033" not in text


def test_characters_survive_the_end_of_a_buffer(megaaot):
    long = "€é" * 9000
    assert long in megaaot("env", f"--cache={long}").stdout


def test_exports_hold_nothing_of_the_users(megaaot):
    env = dict.fromkeys(["CUDA_MODULE_LOADING", "MEGAAOT_SHARED"], "$(touch ran)'\n")
    exports = megaaot("env", "--export", "--cache=`touch ran`", env=env).stdout
    assert re.fullmatch(r"(export \w+=\w+\n)+", exports)


def test_a_result_that_cannot_be_written_is_a_failure(megaaot):
    for arguments in (["env"], ["env", "--json"], ["--help"]):
        with open("/dev/full", "w") as full:
            assert "cannot write the result" in megaaot(*arguments, stdout=full, code=5).stderr
