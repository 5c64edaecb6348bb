"""Asks the built product for all that others can depend on, as lines for promises.txt.

Run as a program, it adds what is new to that file. It never takes a line out.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.command.terminal import commands, options
from tests.conftest import Command
from tests.promises import samples

LIST = Path("tests/promises/promises.txt")
LIBRARIES = ["loader/libmegaaot.so", "loader/libmegaaot.a", "aot/record/libmegaaot_aot.so"]
HEADERS = ["-Iloader/include", "-include", "aot/record/include/megaaot_aot.h"]
TOOLS = Path(os.environ["MEGAAOT_TOOLKIT"]) / "bin"

PYTHON_NAMES = """
import inspect, megaaot, megaaot.lightning, megaaot.torch, megaaot.transformers

def show(name, thing):
    print(name)
    if inspect.isclass(thing):
        for base in thing.__mro__[1:]:
            if issubclass(base, Exception):
                print(name, "is", base.__name__)
        for member, value in vars(thing).items():
            if not member.startswith("_") or member == "__call__":
                show(f"{name}.{member}", value)
    elif inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            where = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"argument {place}"
            print(name, where, parameter.name)

for module in (megaaot, megaaot.torch, megaaot.lightning, megaaot.transformers):
    for name in module.__all__:
        show(f"{module.__name__}.{name}", getattr(module, name))
"""


def output_of(*words, **how):
    return subprocess.run(words, text=True, stdout=subprocess.PIPE, check=True, **how).stdout


def symbols(megaaot):
    for library in LIBRARIES:
        table = "--dynamic" if library.endswith(".so") else "--extern-only"
        listing = output_of(TOOLS / "x86_64-conda-linux-gnu-nm", table, "--defined-only", library)
        for name in re.findall(r" [A-Z] (megaaot_\w+)", listing):
            yield f"symbol {Path(library).name} {name}"


def declarations(megaaot):
    """Prototypes as the compiler sees them, members' types and offsets, and constants' values."""
    compiler, here = [TOOLS / "gcc", *HEADERS, "-xc"], megaaot.directory
    source = output_of(*compiler, "-E", "-P", "-dD", "/dev/null")
    lines = []
    for body, struct in re.findall(r"typedef struct megaaot_\w+ {(.*?)} (\w+);", source, re.DOTALL):
        for declaration in body.split(";")[:-1]:
            kind, names = re.fullmatch(
                r"\s*(.*?) ?(\**\w+(?:\[\d+\])?(?:, .*)?)", declaration
            ).groups()
            for name in names.split(", "):
                member = re.search(r"\w+", name)[0]
                lines.append((f"member {struct} {kind} {name} at", f"offsetof({struct}, {member})"))
    for name in set(re.findall(r"\bMEGAAOT_\w+(?= =| \(?-?\d)", source)):
        lines.append((f"constant {name} is", name))
    prints = "".join(f'printf("{text} %ld\\n", (long){value});' for text, value in lines)
    program = f"#include <stdio.h>\nint main(void) {{ {prints} }}"
    output_of(
        *compiler, "-", "-o", here / "layout", "-aux-info", here / "prototypes", input=program
    )
    yield from output_of(here / "layout").splitlines()
    for result, name, parameters in re.findall(
        r"extern (.*?)(megaaot_\w+) (\(.*\));", (here / "prototypes").read_text()
    ):
        yield f"function {name} {parameters} returns {result.strip()}"
    for result, name, parameters in re.findall(
        r"typedef (\w+) (megaaot_\w+)\((.*?)\);", source, re.DOTALL
    ):
        kinds = [
            re.sub(r"\w+$", "", " ".join(one.split())).strip() for one in parameters.split(",")
        ]
        yield f"callback {name} ({', '.join(kinds)}) returns {result}"


def command_line(megaaot):
    for command in commands(megaaot):
        yield f"command {command}"
        yield from (f"flag {command} {option}" for option in options(megaaot, command))
        letters = re.findall(
            r"^  (-\w), ", megaaot(*command.split(), "--help").stdout, re.MULTILINE
        )
        yield from (f"flag {command} {letter}" for letter in letters)
    for setting in megaaot.json("env")["settings"]:
        yield f"setting {setting['name']}"


def manifest_keys(megaaot):
    for line in output_of(
        "tests/promises/manifest_keys", "tests/promises/every_mapping.yaml"
    ).splitlines():
        key, place = line.split(" ", 1)
        yield f"manifest {place}: {key}"


def python_names(megaaot):
    env = os.environ | {"PYTHONPATH": "python", "MEGAAOT_DISABLE": "1"}
    yield from (
        f"python {line}"
        for line in output_of(sys.executable, "-Bc", PYTHON_NAMES, env=env).splitlines()
    )


def fields(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict) and path.rpartition(".")[2] not in samples.OPEN_OBJECTS:
        for name, member in value.items():
            yield f"{path}.{name}"
            yield from fields(member, f"{path}.{name}")


def json_and_events(megaaot):
    listed = set(commands(megaaot))
    unsampled = listed - samples.JSON_SAMPLES.keys() - samples.NO_JSON
    assert not unsampled, f"add {sorted(unsampled)} to JSON_SAMPLES in tests/promises/samples.py"
    samples.prepare(megaaot)
    for command in filter(listed.__contains__, samples.JSON_SAMPLES):
        for value in samples.printed(megaaot, command):
            yield from (f"json {command} {field}" for field in fields(value))
    lock = json.loads((megaaot.directory / "built.lock").read_text())
    yield from (f"lock {field}" for field in fields(lock))
    samples.cause_rare_events(megaaot)
    for event in megaaot.events():
        yield from (f"event {event['name']} {field}" for field in fields(event))


def survey(megaaot):
    parts = (symbols, declarations, command_line, manifest_keys, python_names, json_and_events)
    return {line for part in parts for line in part(megaaot)}


def promised(path=LIST):
    return set(path.read_text().splitlines())


def update():
    path = os.environ["BUILD_WORKSPACE_DIRECTORY"] / LIST
    with tempfile.TemporaryDirectory() as directory:
        found, before = survey(Command(Path(directory))), promised(path)
    path.write_text("".join(f"{line}\n" for line in sorted(found | before)))
    for line in sorted(found - before):
        print(f"added: {line}")
    for line in sorted(before - found):
        print(f"GONE: {line}")
    return 1 if before - found else 0


if __name__ == "__main__":
    sys.exit(update())
