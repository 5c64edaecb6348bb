"""The check for cycles, on small trees."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKER = Path("tests/layout/cycles.py").absolute()
ENV = os.environ | {"PATH": f"{os.environ['MEGAAOT_TOOLKIT']}/bin:{os.environ['PATH']}"}
ONE_WAY = {
    "a.h": "int a(void);",
    "a.c": '#include "a.h"\n#include "b.h"\nint a(void) { return b(); }',
    "b.h": "int b(void);",
    "b.c": '#include "b.h"\nint b(void) { return 0; }',
}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"b.h": '#include "a.h"\nint b(void);'}, "b.h includes a.h"),
        ({"b.h": '#include "c.h"\nint b(void);', "c.h": '#include "a.h"'}, "c.h includes a.h"),
        ({"b.c": "int a(void);\nint b(void) { return a(); }"}, "b.c uses a of a.c"),
    ],
)
def test_only_a_cycle_fails(tmp_path, change, reason):
    files = ONE_WAY | change
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    commands = [["gcc", "-c", f"{unit}.c", "-o", f"{unit}.o"] for unit in "ab"]
    for command in commands:
        subprocess.run(command, cwd=tmp_path, env=ENV, check=True)
    actions = json.dumps({"actions": [{"arguments": command} for command in commands]})
    how = {"cwd": tmp_path, "env": ENV, "input": actions, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, CHECKER, *files], **how)
    assert (done.returncode, done.stderr) == (1 if reason else 0, "")
    assert reason in done.stdout if reason else not done.stdout
