# Filesystem work that may fail for a moment or hang for ever. Every wait here has a deadline.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//cache/local:__pkg__",
        "//cache/shared:__pkg__",
    ],
    deps = ["//base"],
)
