# The one writer of receipts, which the command and the Python package both call.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//aot/record:__pkg__",
        "//tools/command/bench:__pkg__",
    ],
    deps = ["//aot/record:state"],
    alwayslink = True,
)
