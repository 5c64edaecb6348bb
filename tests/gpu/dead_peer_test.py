"""With a real driver and NCCL, a rank whose peer is killed reads nothing of the lost step."""

import subprocess
import sys

import pytest


@pytest.mark.alone
def test_twenty_deaths_in_c_and_in_python():
    command = [sys.executable, "tests/gpu/dead_peer.py", "--seconds=280"]
    assert subprocess.run(command, check=False).returncode == 0
