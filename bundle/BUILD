# What is stored: a key, a plan, and their encodings. Nothing here calls CUDA or reads a file.
# Stored bytes are untrusted, so a plan is validated whole, and the code above relies on that.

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
