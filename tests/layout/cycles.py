"""Fails if C files depend on each other in a circle. `./dev lint` runs it, through cycles.sh.

A .c file and its .h are one unit. A unit depends on the headers that it includes, and on the units
that define the symbols which its object file uses. The second kind catches a header that declares
another file's functions.

The arguments are the C files. Bazel's compile actions come on stdin, as `aquery` prints them.
"""

import graphlib
import itertools
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# From a unit, to the units that it depends on, to the first reason found.
Graph = dict[str, dict[str, str]]
Edge = tuple[str, str, str]


def unit_of(path: str) -> str:
    return os.path.splitext(path)[0]


def includes(files: set[str]) -> Iterator[Edge]:
    for file in sorted(files):
        for name in re.findall(r'^\s*#\s*include "(.+?)"', Path(file).read_text(), re.MULTILINE):
            for header in {name, os.path.join(os.path.dirname(file), name)} & files:
                yield file, header, f"includes {header}"


def symbols(object_file: str, *options: str) -> list[str]:
    command = ["nm", "--extern-only", "--just-symbols", *options, object_file]
    return subprocess.check_output(command, text=True).split()


def links(objects: dict[str, str]) -> Iterator[Edge]:
    definers = defaultdict(list)
    for source, object_file in objects.items():
        for symbol in symbols(object_file, "--defined-only"):
            definers[symbol].append(source)
    for source, object_file in objects.items():
        for symbol in symbols(object_file, "--undefined-only"):
            for definer in definers[symbol]:
                yield source, definer, f"uses {symbol} of {definer}"


def objects_by_source(actions: list[dict[str, list[str]]]) -> dict[str, str]:
    commands = [action["arguments"] for action in actions]
    return {words[words.index("-c") + 1]: words[words.index("-o") + 1] for words in commands}


def cycles(graph: Graph) -> Iterator[list[str]]:
    """Yields each cycle's reasons, and cuts its last edge, until no cycle is left."""
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            units = error.args[1][::-1]
        yield [graph[user][used] for user, used in itertools.pairwise(units)]
        del graph[units[-2]][units[-1]]


def main() -> int:
    files = {os.path.normpath(path) for path in sys.argv[1:]}
    objects = objects_by_source(json.load(sys.stdin)["actions"])
    graph: Graph = defaultdict(dict)
    for user, used, reason in [*includes(files), *links(objects)]:
        if unit_of(user) != unit_of(used):
            graph[unit_of(user)].setdefault(unit_of(used), f"{user} {reason}")
    found = list(cycles(graph))
    for reasons in found:
        print("cycle among C files; move what they share into a file below them:")
        print(*(f"    {reason}" for reason in reasons), sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
