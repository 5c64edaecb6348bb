# The local tier: one live database on this machine's own disk, which many processes use at once.
# Nothing stays open between calls. A damaged file is set aside, and another program's is left alone.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//cache:__pkg__"],
    deps = [
        "//cache/io",
        "//cache/lmdb",
    ],
)
