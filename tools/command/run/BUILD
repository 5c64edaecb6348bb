# Loads a bundle and launches it, with tensors from files. No tensor's type is ever converted.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//tests:__subpackages__",
        "//tools/command:__pkg__",
        "//tools/command/bench:__pkg__",
    ],
    deps = [
        "//loader",
        "//tools/command/cli",
    ],
)
