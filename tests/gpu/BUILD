load("//tests:rules.bzl", "c_test", "python_test")

PROGRAMS = [
    "conftest.py",
    "//examples/regression:train",
    "//tests/programs:bundles",
]

c_test(
    name = "kernels_test",
    deps = [
        "//tests/loader:any_driver",
        "//tests/loader:fixture",
    ],
)

python_test(
    name = "regression_test",
    data = PROGRAMS,
)

# Its tree of files is what `./dev gpu-pack` copies. Only a test can hold another.
sh_test(
    name = "pack",
    srcs = ["run.sh"],
    data = glob(["*.py"]) + PROGRAMS[1:] + [
        ":kernels_test",
        "//tests:conftest.py",
        "//tools/command:megaaot",
    ],
    tags = ["manual"],
)
