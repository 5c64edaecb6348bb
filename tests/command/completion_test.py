"""The completion scripts, typed at in real shells."""

import re
import shutil

import pytest
from terminal import Terminal, commands, options

# Each makes `megaaot` print the words that it was given, and loads the script.
SHELLS = {
    "bash": ("--norc", "megaaot() { printf '<%s>' \"$@\"; echo END$?; }; . ./script"),
    "zsh": (
        "-f",
        "megaaot() { printf '<%s>' \"$@\"; echo END$?; }; autoload compinit; "
        "cp script directory/_megaaot; fpath=(directory $fpath); compinit -uD",
    ),
    "fish": ("-N", "function megaaot; printf '<%s>' $argv; echo END$status; end; source script"),
}
ODD_NAME = "odd $(touch ran) 'x';.yaml"


@pytest.fixture(params=SHELLS)
def complete(request, megaaot):
    """Types a line, in which a tab asks for completion, and returns the words that result."""
    shell, here = request.param, megaaot.directory
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (here / "script").write_text(megaaot("completion", shell).stdout)
    (here / "directory").mkdir()
    for name in ("direct.lock", ODD_NAME):
        (here / name).touch()
    env = {"PATH": megaaot.env["PATH"], "TERM": "xterm", "HOME": here / "directory"}
    flag, set_up = SHELLS[shell]
    with Terminal([shell, flag], env, here, columns=300) as terminal:

        def typed(line):
            terminal.type(f"megaaot {line}\n")
            return re.findall("<(?!%s)(.*?)>", terminal.read(until="END0"))

        terminal.type(f"{set_up}; megaaot\n")
        terminal.read(until="END0")
        yield typed


def test_commands_options_and_values_complete(complete):
    assert complete("bui\t--ti\t1m") in (
        ["build", "--time-limit", "1m"],
        ["build", "--time-limit=1m"],
    )
    assert complete("cac\tveri\t--rep\t") == ["cache", "verify", "--repair"]
    assert complete("cache gc --tier sh\t") == ["cache", "gc", "--tier", "shared"]
    assert complete("cache gc --tier=lo\t") == ["cache", "gc", "--tier=local"]
    assert complete("completion f\t") == ["completion", "fish"]
    assert complete("run --graphs bl\t")[-1] == "block"
    assert complete("fetch --cache dir\t")[-1].rstrip("/") == "directory"
    assert complete("build --lock direct.\t")[-1] == "direct.lock"
    assert complete("build --retries direct.\t")[-1] == "direct."
    assert complete("record -- unam\t")[-1] == "uname"
    assert complete("repl\t") == ["repl"]


def test_a_file_name_stays_text(megaaot, complete):
    assert complete("build odd\t") == ["build", ODD_NAME]
    assert not (megaaot.directory / "ran").exists()


def test_every_script_has_every_command_and_option(megaaot):
    listed = {command: options(megaaot, command) for command in commands(megaaot)}
    assert "--repair" in listed["cache verify"]
    for shell in ("bash", "zsh"):
        cases = dict(
            re.findall(
                r"\n    '(.+?)'\)(.*?)(?=\n    ['e])",
                megaaot("completion", shell).stdout,
                re.DOTALL,
            )
        )
        for command, names in listed.items():
            assert set(names) <= set(re.findall(r"--[\w-]+", cases[command]))
    fish = re.findall(r"is \"(.+?)\"' -l (\S+)", megaaot("completion", "fish").stdout)
    assert fish == [(command, name[2:]) for command, names in listed.items() for name in names]


def test_another_shell_is_refused(megaaot):
    assert "bash, zsh and fish" in megaaot("completion", "tcsh", code=2).stderr
