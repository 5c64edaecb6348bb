# Tests of the manual. links.py needs the whole checkout, so `./dev lint` runs that one.

load("//tests:rules.bzl", "python_test")

python_test(
    name = "tutorial_test",
    data = [
        "//docs:tutorial.md",
        "//tests/python:simulated_gpu",
    ],
)
