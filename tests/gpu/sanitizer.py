"""Finds NVIDIA's compute-sanitizer."""

import os
import shutil

import pytest


def sanitizer():
    """The words that run a program under it. Skips the test if there is none."""
    found = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if not found:
        pytest.skip("there is no compute-sanitizer")
    return [found, "--error-exitcode=9", "--print-limit=5"]
