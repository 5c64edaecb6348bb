# Times a bundle, and compares two timings. A run wins only if what it requested was observed.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//tools/command:__pkg__"],
    deps = [
        "//aot/compile",
        "//aot/receipt",
        "//tools/command/cli",
        "//tools/command/run",
    ],
)
