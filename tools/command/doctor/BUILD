# Says what is wrong with this machine's setup. It repairs nothing, and never waits past the timeout.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//tools/command:__pkg__"],
    deps = [
        "//aot/compile",
        "//cache",
        "//runtime",
        "//tools/command/cli",
    ],
)
