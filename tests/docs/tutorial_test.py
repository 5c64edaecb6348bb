"""Runs the tutorial's commands, and checks the output that it shows.

Installing is left to tests/install, and PyTorch runs on the simulated GPU.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

TUTORIAL = Path("docs/tutorial.md").read_text(encoding="utf-8")


def follow(number, megaaot, directory):
    """Runs or saves each block of a section, and returns the outputs."""
    section = TUTORIAL.split(f"\n## {number}. ")[1].split("\n## ")[0]
    folders = [megaaot.program.parent, Path(sys.executable).parent, megaaot.env["PATH"]]
    env = megaaot.env | {"PATH": os.pathsep.join(map(str, folders)), "TMPDIR": str(directory)}
    outputs = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if language == "python":
            block = "cat >train.py <<'END'\n" + block.replace('"cuda"', '"cpu"') + "END\n"
        if language != "text":
            # Each block has a shell of its own, so this carries `cd` and `export` to the next.
            script = f"exec 2>&1; . $0; {block} (export -p; printf 'cd %q' \"$PWD\") >$0"
            saved = megaaot.directory / "shell"
            saved.touch()
            done = subprocess.run(
                ["bash", "-ec", script, saved],
                cwd=directory,
                env=env,
                text=True,
                capture_output=True,
            )
            assert done.returncode == 0, f"{block}\n{done.stdout}"
            outputs.append(done.stdout)
        else:
            for line in block.splitlines():
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"^{pattern}$", outputs[-1], re.MULTILINE), outputs[-1]
    return outputs


def test_a_manifest_is_built_and_shared(megaaot, tmp_path):
    shutil.copytree("examples/regression", tmp_path / "examples/regression")
    follow(2, megaaot, tmp_path)
    assert list(tmp_path.glob("*/other-machine/data.mdb"))


def test_a_pytorch_step_is_recorded_and_then_hits(megaaot, tmp_path):
    megaaot.env["PYTHONPATH"] = str(megaaot.top / "tests/python/simulated_gpu/site")
    _, miss, hit, _ = follow(3, megaaot, tmp_path)
    assert "train_step is running" not in hit
    assert re.findall("loss .*", hit) == re.findall("loss .*", miss)
