"""How the time and memory of `megaaot build` grow with GPT-2's manifest, compiles aside.

It grows in two ways: by its repeat count, and by its text. docs/results.md has the figures.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

GPT2 = Path("examples/gpt2/gpt2.yaml")
GROWTH, RATIO_MAX = 10, 12
SYNC = "    - sync: model\n      no_sync: accumulate\n"


def deeper(text: str, times: int) -> str:
    return re.sub(r"depth: (\d+)", lambda found: f"depth: {int(found[1]) * times}", text)


def split(text: str, indent: int) -> dict[str, str]:
    """The members of a mapping, each as the text after its colon."""
    pieces = re.split(rf"^ {{{indent}}}(\w+):", text, flags=re.MULTILINE)
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def renamed(text: str, suffix: str) -> dict[str, str]:
    """The sections of the manifest, with a suffix on every name that they share."""

    def rename(before: str, names: Iterable[str], after: str, text: str) -> str:
        pattern = rf"({before})({'|'.join(names)})\b(?={after})"
        return re.sub(pattern, rf"\1\2{suffix}", text, flags=re.MULTILINE)

    sections = split(text, 0)
    words = [name for key in ("derived", "parts", "routines") for name in split(sections[key], 2)]
    words += [*split(sections["buffers"], 4), "measure", "update"]
    kernels, layers = list(split(sections["kernels"], 2)), list(split(sections["layers"], 2))
    text = re.sub(r"^(  (\w+): \{source: [^,}]*)\}", r"\1, entry: \2}", text, flags=re.MULTILINE)
    text = rename(r"\b", words, "", text).replace(f"    tensors{suffix}:", "    tensors:")
    text = rename(r"\b", ["init"], r"\(", text)
    text = rename("^  ", kernels, ": {", rename("launch: ", kernels, "", text))
    text = rename(r"^  |^ +\w+: ", layers, r":$|[(\[.]|$", text)
    return split(rename("^  ", ["model"], ":", text), 0)


def longer(text: str, times: int) -> str:
    """As many models, with names of their own, in the same graphs."""
    text = re.sub(r" *#.*", "", text)
    copies = [renamed(text, f"_{i}") for i in range(times)]
    whole = dict(copies[0])
    for key in ("derived", "kernels", "layers", "parts", "gradients", "routines"):
        whole[key] = "".join(copy[key] for copy in copies)
    for key in ("buffers", "graphs"):
        members = [split(copy[key], 2) for copy in copies]
        whole[key] = "\n"
        for name in members[0]:
            before, sync, after = zip(*(one[name].partition(SYNC) for one in members), strict=True)
            groups = ", ".join(f"model_{i}" for i in range(times))
            steps = [*before, sync[0].replace("model", groups), *after]
            whole[key] += f"  {name}:" + "".join(steps)
    return "".join(f"{key}:{section}" for key, section in whole.items())


class Builder:
    def __init__(self, program: str, directory: Path) -> None:
        self.program, self.directory, self.builds = program, directory, 0

    def build(self, text: str) -> tuple[float, float, int]:
        """CPU seconds, peak MiB and compiles. A new value makes a new bundle of the same code."""
        self.builds += 1
        manifest = self.directory / "manifest.yaml"
        manifest.write_text(text)
        words = [self.program, "build", str(manifest), f"--cache={self.directory}/cache", "--json"]
        words += [f"--lock={self.directory}/lock", f"--set=weight_decay={self.builds}e-4"]
        env = {k: v for k, v in os.environ.items() if not re.match("MEGAAOT_(?!TOOLKIT)", k)}
        with subprocess.Popen(words, stdout=subprocess.PIPE, env=env) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the build failed")
        result = json.loads(output)
        assert result["bundles"][0]["status"] == "built"
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, result["compiled"]

    def measure(self, text: str, runs: int) -> tuple[float, float]:
        """The least of some builds that compile nothing."""
        results: list[tuple[float, float, int]] = []
        while len(results) < runs:
            result = self.build(text)
            if result[2] == 0:
                results.append(result)
        return min(result[0] for result in results), min(result[1] for result in results)


def compare(builder: Builder, name: str, grow: Callable[[str, int], str], runs: int) -> bool:
    """Prints a row for each size. Returns whether ten times GPT-2 meets the target."""
    before, ratios = (0.0, 0.0), []
    for times in (1, GROWTH, GROWTH * GROWTH):
        text = grow(GPT2.read_text(), times)
        seconds, mebibytes = builder.measure(text, runs)
        row = f"{name:7}{times:5}x{len(text) / 1000:9.0f} kB{seconds:9.3f} s{mebibytes:8.0f} MiB"
        if times > 1:
            ratios.append((seconds / before[0], mebibytes / before[1]))
            row += "{:8.1f}x time{:6.1f}x memory".format(*ratios[-1])
        print(row, flush=True)
        before = seconds, mebibytes
    return max(ratios[0]) <= RATIO_MAX


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megaaot", default="tools/command/megaaot")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        builder = Builder(options.megaaot, Path(directory))
        ways = {"repeat": deeper, "text": longer}
        met = [compare(builder, name, grow, options.runs) for name, grow in ways.items()]
    if not all(met):
        sys.exit(f"{GROWTH} times the size took more than {RATIO_MAX} times as much")


if __name__ == "__main__":
    main()
