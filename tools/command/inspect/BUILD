# Shows what a bundle holds. It needs no GPU.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//tools/command:__pkg__"],
    deps = [
        "//aot/compile",
        "//aot/passes",
        "//aot/prototype",
        "//tools/command/cli",
    ],
)
