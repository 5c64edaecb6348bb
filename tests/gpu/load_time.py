"""Benchmark: from request to ready-to-launch in the example trainer, each time in a new process."""

import json
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

RUNS = 21
LOCK = "tests/programs/bundles/regression.lock"

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "pixels").write_bytes(bytes(1797 * 64 * 4))
    (folder / "labels").write_bytes(bytes(1797 * 4))
    env = os.environ | {"MEGAAOT_CACHE": f"{name}/cache"}
    fetch = ["tools/command/megaaot", "fetch", LOCK, "--shared=tests/programs/bundles/shared"]
    subprocess.run(fetch, env=env, check=True, stdout=subprocess.DEVNULL)
    train = [
        "examples/regression/train",
        LOCK,
        f"{name}/pixels",
        f"{name}/labels",
        f"{name}/w",
        "1",
    ]
    env["MEGAAOT_EVENTS"] = f"{name}/events"
    outputs = [subprocess.check_output(train, env=env, text=True) for _ in range(RUNS)]
    events = [json.loads(line) for line in (folder / "events").read_text().splitlines()]

times = [float(re.search(r"in ([\d.]+) ms", output)[1]) for output in outputs]
print(f"ready to launch: median {statistics.median(times)} ms, {min(times)} to {max(times)} ms")
loads = [event["attributes"] for event in events if event["name"] == "after_load"]
for phase in (name for name in loads[0] if name.endswith("_ms")):
    print(f"  {phase}: {statistics.median(load[phase] for load in loads)}")
