exports_files(["gpt2.yaml"])

cc_binary(
    name = "train",
    srcs = ["main.c"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//examples/trainer"],
)
