load("//tests:rules.bzl", "python_test")

python_test(
    name = "adapter_test",
    data = ["//python"],
)

python_test(
    name = "training_test",
    data = ["//python"],
)

filegroup(
    name = "block_cases",
    srcs = [
        "block_cases.py",
        "block_ranks.py",
        "simulated_gpu.py",
    ],
    visibility = ["//tests:__subpackages__"],
)

python_test(
    name = "blocks_test",
    size = "large",
    data = [
        ":block_cases",
        "//examples/pytorch:scripts",
        "//python",
    ],
)
