cc_library(
    name = "npy",
    srcs = ["npy.c"],
    hdrs = ["npy.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//base",
        "//bundle",
        "//loader",
    ],
)

cc_binary(
    name = "megaaot",
    srcs = glob(
        [
            "*.c",
            "*.h",
        ],
        exclude = ["npy.*"],
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":npy",
        "//aot",
        "//aot/compile",
        "//aot/manifest",
        "//aot/passes",
        "//aot/record",
        "//base",
        "//bundle",
        "//cache",
        "//loader",
        "//runtime",
    ],
)
