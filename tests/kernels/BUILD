load("//tests:rules.bzl", "python_test")

filegroup(
    name = "cases",
    srcs = [
        "cases.py",
        "reference.py",
        "trial.py",
    ],
    visibility = ["//tests/gpu:__pkg__"],
)

python_test(
    name = "compile_test",
    data = [
        ":cases",
        "//kernels:sources",
    ],
)

python_test(
    name = "cpu_test",
    data = glob(["cpu/*"]) + [
        ":cases",
        "//kernels:sources",
    ],
)

python_test(
    name = "reference_test",
    data = ["reference.py"],
)

python_test(
    name = "contracts_test",
    data = [
        ":cases",
        "//tests/aot:checks.py",
    ],
)
