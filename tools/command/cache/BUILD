# The commands that look after the caches. One tier's failure, or one file's, doesn't stop the rest.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//tools/command:__pkg__"],
    deps = [
        "//cache",
        "//tools/command/cli",
    ],
)
