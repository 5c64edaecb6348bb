exports_files(["llama.yaml"])

cc_binary(
    name = "train",
    srcs = glob([
        "*.c",
        "*.h",
    ]),
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//examples/trainer",
        "@deps//:yaml",
    ],
)
