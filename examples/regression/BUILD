filegroup(
    name = "manifest",
    srcs = glob([
        "*.cu",
        "*.cuh",
        "*.yaml",
    ]),
    visibility = ["//tests:__subpackages__"],
)

cc_binary(
    name = "train",
    srcs = ["train.c"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//loader:static",
        "@deps//:cuda_driver",
    ],
)

cc_binary(
    name = "train_parallel",
    srcs = ["train_parallel.c"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//loader:static",
        "@deps//:cuda_driver",
    ],
)
