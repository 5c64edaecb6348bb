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

filegroup(
    name = "on_cpu",
    testonly = True,
    srcs = glob(["cpu/*"]) + [
        "on_cpu.py",
        "//kernels:sources",
        "//tests/fake:cpu_kernels.h",
    ],
    visibility = ["//tests/llama:__pkg__"],
)

python_test(
    name = "cpu_test",
    data = [
        ":cases",
        ":on_cpu",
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
