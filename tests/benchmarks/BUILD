# The GPU benchmarks that can run on the simulated GPU.

load("//tests:rules.bzl", "python_test")

python_test(
    name = "survey_test",
    size = "large",
    data = [
        "//tests/python:simulated_gpu",
        "//tools/benchmarks/gpu:scripts",
    ],
)
