# Turns event logs into a timeline. A log may be cut short or damaged, so any field may be missing.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//tools/command:__pkg__"],
    deps = ["//tools/command/cli"],
)
