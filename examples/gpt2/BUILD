exports_files(["gpt2.yaml"])

cc_binary(
    name = "train",
    srcs = glob([
        "*.c",
        "*.h",
    ]),
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//loader:static",
        "@deps//:cuda_driver",
    ],
)
