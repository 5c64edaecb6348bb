package(default_visibility = ["//tests:__subpackages__"])

filegroup(
    name = "scripts",
    srcs = glob(["*.py"]),
)

cc_binary(
    name = "train",
    srcs = ["train.c"],
    deps = [
        "//loader:static",
        "@deps//:cuda_driver",
    ],
)
