"""Prints "N passed, N failed, N skipped" for the test cases in Bazel build event files.

A file that ends in .xml is pytest's own report.

A test program that crashed, timed out or did not build counts as a failure, whatever it reported.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count_cases(report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            counts["failed"] += 1
        elif case.find("skipped") is not None or case.get("status") == "notrun":
            counts["skipped"] += 1
        else:
            counts["passed"] += 1
    return counts


def count_program(result: dict[str, Any]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for output in result.get("testActionOutput", []):
        if output["name"] == "test.xml":
            counts += count_cases(Path(unquote(urlparse(output["uri"]).path)))
    if result.get("status") != "PASSED" and not counts["failed"]:
        counts["failed"] += 1
    return counts


def count_run(events: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    succeeded = False
    for line in events.read_text().splitlines() if events.exists() else []:
        event = json.loads(line)
        if "testResult" in event:
            counts += count_program(event["testResult"])
        if "finished" in event:
            succeeded = event["finished"]["exitCode"]["name"] == "SUCCESS"
    if not succeeded and not counts["failed"]:
        counts["failed"] += 1
    return counts


def count_file(path: Path) -> Counter[str]:
    if path.suffix != ".xml":
        return count_run(path)
    return count_cases(path) if path.exists() else Counter(failed=1)


def main() -> None:
    counts = sum((count_file(Path(path)) for path in sys.argv[1:]), Counter[str]())
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")


if __name__ == "__main__":
    main()
