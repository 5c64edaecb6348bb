"""`megaaot inspect`, `run` and `bench` on a recording that has stops, on the fake driver."""

import numpy as np
import pytest

from tests.promises.recording import record

ASSUMED = np.float32([1, 2, 3, 4])


def prepare(megaaot, stops, x=ASSUMED):
    """Returns the words that name the recording and its files."""
    record(megaaot, ["a", "b"], env={"STOPS": stops})
    megaaot.env["LD_LIBRARY_PATH"] = str(megaaot.top / "tests/fake")
    np.save(megaaot.directory / "x.npy", x)
    return ["recorded.lock", "--in=x=x.npy", "--in=w=x.npy"]


def test_inspect_shows_each_stop_at_its_place(megaaot):
    prepare(megaaot, "all")
    assert megaaot("inspect", "recorded.lock").stdout.splitlines()[-4:] == [
        "    4  copy  after 3",
        "       assumes that 'seen' is [1, 2, 3, 4], at model.py:7",
        "       pauses for the optimizer",
        "  a miss puts back 16 B of the state",
    ]
    assumption, pause = megaaot.json("inspect", "recorded.lock")["bundles"][0]["graphs"][0]["stops"]
    assert bytes.fromhex(assumption["expected"]) == ASSUMED.tobytes()
    assert pause == {"kind": "pause", "position": 5, "what": "the optimizer"}


@pytest.mark.parametrize("command", ["run", "bench"])
def test_a_command_checks_assumptions(megaaot, command):
    words = [command, *prepare(megaaot, "no pause"), "--steps=5"]
    megaaot(*words)
    np.save(megaaot.directory / "x.npy", 2 * ASSUMED)
    assert "at model.py:7 it assumes that element 0" in megaaot(*words, code=3).stderr


@pytest.mark.parametrize("command", ["run", "bench"])
def test_a_command_refuses_a_pause(megaaot, command):
    error = megaaot(command, *prepare(megaaot, "all"), "--steps=5", code=2).stderr
    assert "pauses for the optimizer, which only its trainer can do" in error
