load("//tests:rules.bzl", "python_test")

filegroup(
    name = "cases",
    testonly = True,
    srcs = [
        "llama_cases.py",
        "//examples/llama:train",
        "//tests/gpu:ranks.py",
        "//tests/programs:llama_tiny",
    ],
    visibility = ["//tests/gpu:__pkg__"],
)

python_test(
    name = "cpu_test",
    size = "large",
    data = [
        ":cases",
        "//tests/fake:libcublasLt.so.13",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libnccl.so.2",
        "//tests/kernels:on_cpu",
    ],
    # Training takes too long under the sanitizer. These cases read and write each kind of file.
    env = select({
        "//tests/python:asan": {"TESTBRIDGE_TEST_ONLY": "refused or from_scratch"},
        "//conditions:default": {},
    }),
)
