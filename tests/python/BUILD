load("//tests:rules.bzl", "python_test")

python_test(
    name = "adapter_test",
    data = ["//python"],
)

python_test(
    name = "training_test",
    data = ["//python"],
)

python_test(
    name = "update_check_test",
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

filegroup(
    name = "copy_cases",
    srcs = ["copy_cases.py"],
    visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "copy_source",
    textual_hdrs = ["//python:native/copy.cu"],
)

# Python can't open a library that needs a sanitizer's.
cc_binary(
    name = "copy_driver.so",
    srcs = ["copy_driver.cc"],
    copts = ["-fno-sanitize=all"],
    linkopts = ["-nostdlib"],
    linkshared = True,
    deps = [
        ":copy_source",
        "@deps//:cuda_headers",
    ],
)

python_test(
    name = "copies_test",
    data = [
        ":copy_cases",
        ":copy_driver.so",
        "//python",
    ],
)
