KEY = [
    "key",
    "nearest",
    "target",
]

# The only part of this folder that the cache may see.
cc_library(
    name = "key",
    srcs = [name + ".c" for name in KEY],
    hdrs = [name + ".h" for name in KEY],
    visibility = ["//cache/entry:__pkg__"],
    deps = ["//base"],
)

cc_library(
    name = "bundle",
    srcs = glob(
        ["*.c"],
        exclude = [name + ".c" for name in KEY],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = [name + ".h" for name in KEY],
    ),
    visibility = [
        "//aot:__subpackages__",
        "//loader:__pkg__",
        "//runtime:__pkg__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        ":key",
        "//base",
    ],
)
