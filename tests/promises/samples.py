"""Runs of the product that between them print every JSON field and send every event.

A new command needs an entry in JSON_SAMPLES, or in NO_JSON. A field that none of these runs
prints needs another run.
"""

import json
import shutil

import numpy as np

from tests.command.helpers import use_scripted_nvrtc
from tests.gpu.ranks import run_ranks
from tests.promises.recording import record

NO_JSON = {"completion"}

# Words for the command, in the order in which they are run. `prepare` makes the files. Each run's
# output is also saved as COMMAND.json, for later ones to read. The exit code doesn't matter.
JSON_SAMPLES = {
    "keygen": ["ci.key"],
    "build": ["layers.yaml --shared=shared --sign=ci.key --lock=built.lock"],
    "fetch": ["built.lock --cache=other --shared=shared", "built.lock --set=depth=3"],
    "inspect": [
        "built.lock",
        "{programs}/bundles/collectives.lock",
        "{programs}/launch_bundles/launches.lock",
        "mesh.lock",
        "reads.lock",
        "stops.lock",
    ],
    "run": ["built.lock --graph=step --in=x=x.npy"],
    "bench": ["built.lock --graph=step --in=x=x.npy --steps=5 --tokens=1 --kernel=scale"],
    "compare": ["bench.json bench.json"],
    "record": ["--lock=job.lock -- {megaaot} run built.lock --graph=step --steps=0"],
    "trace": ["events.jsonl"],
    "doctor": [""],
    "env": [""],
    "cache push": ["built.lock --shared=pushed"],
    "cache list": ["--shared=absent"],
    "cache stats": ["--shared=shared"],
    "cache pin": ["built.lock"],
    "cache unpin": ["built.lock"],
    "cache verify": ["--cache=damaged"],
    "cache gc": ["--max-size=0 --dry-run"],
}

# The members of these are the user's names, or an event's attributes.
OPEN_OBJECTS = {"dims", "config", "reads", "shapes", "kernels", "outputs", "args"}


def prepare(megaaot):
    here, programs = megaaot.directory, megaaot.top / "tests/programs"
    for name in ("layers.yaml", "layers.cu"):
        shutil.copyfile(megaaot.top / "tests/promises/golden" / name, here / name)
    np.save(here / "x.npy", np.zeros((16, 16), np.float32))
    (here / "damaged").mkdir()
    (here / "damaged/gate").touch()
    (here / "damaged/data.mdb").write_text("not a database")
    megaaot.env |= {
        "LD_LIBRARY_PATH": megaaot.top / "tests/fake",
        "MEGAAOT_EVENT_FILES": "attached",
    }
    for name, lock in (("bundles", "collectives"), ("launch_bundles", "launches")):
        megaaot("fetch", programs / name / f"{lock}.lock", "--shared", programs / name / "shared")
    megaaot("build", megaaot.top / "tests/promises/golden/mesh/mesh.yaml", "--lock=mesh.lock")
    record(megaaot, ["a", "c"], reads="RATE", env={"RATE": 1})
    (here / "recorded.lock").rename(here / "reads.lock")
    record(megaaot, ["a", "d"], env={"STOPS": "all"})
    (here / "recorded.lock").rename(here / "stops.lock")


def printed(megaaot, command):
    """The JSON values that the command's samples print."""
    for sample in JSON_SAMPLES[command]:
        paths = {"programs": megaaot.top / "tests/programs", "megaaot": megaaot.program}
        words = [word.format(**paths) for word in sample.split()]
        result = megaaot(*command.split(), "--json", *words, code=None)
        assert result.stdout, f"`megaaot {command} {sample}` printed nothing: {result.stderr}"
        (megaaot.directory / f"{command}.json").write_text(result.stdout)
        yield json.loads(result.stdout)


def cause_rare_events(megaaot):
    """A recording's pruning, a retry, a tier's fault, and a bundle from another rank."""
    record(megaaot, ["a", "b"])
    use_scripted_nvrtc(megaaot, "k")
    megaaot("build", "layers.yaml")
    megaaot("fetch", "built.lock", "--cache=damaged", "--shared=shared")
    run = ["run", "built.lock", "--graph=step", "--steps=0", "--id-file=id"]
    run_ranks(megaaot, 2, *run, env=lambda rank: {"MEGAAOT_CACHE": "empty"} if rank else {})
