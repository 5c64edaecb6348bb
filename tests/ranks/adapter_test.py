"""A data-parallel PyTorch step that loses its peer, on the simulated GPU and the fake NCCL."""

import sys


def test_nothing_of_the_lost_step_is_read_and_megaaot_names_the_cause(megaaot):
    megaaot.program, top = sys.executable, megaaot.top
    env = {"LD_LIBRARY_PATH": top / "tests/fake"}
    env["PYTHONPATH"] = f"{top}/tests/python:{top}/tests/ranks"
    arguments = ["--language=python", "--device=cpu", "--trials=3", "--jobs=2", "--seconds=200"]
    output = megaaot("tests/gpu/dead_peer.py", *arguments, env=env, cwd=top).stdout
    assert "python: 0 of 4 runs failed" in output
    assert "error state_dict: MachineError: rank 1 has lost touch" in output
