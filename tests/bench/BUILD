load("//tests:rules.bzl", "python_test")

FAKE = [
    "//tests/fake:libcuda.so.1",
    "//tests/fake:libcupti.so.13",
]

PYTHON = FAKE + glob(["stand_in/*.py"]) + [
    "//aot/record:libmegaaot_aot.so",
    "//python",
]

python_test(
    name = "command_test",
    data = FAKE + [
        "//tests/fake:libcublasLt.so.13",
        "//tests/fake:libnccl.so.2",
        "//tests/gpu:ranks.py",
        "//tests/programs:bundles",
    ],
)

python_test(name = "compare_test")

python_test(
    name = "python_test",
    data = PYTHON + ["//tests/programs:bundles"],
)

python_test(
    name = "benchmarks_test",
    data = PYTHON + [
        "//examples/pytorch:scripts",
        "//tools/benchmarks/gpu",
    ],
)
