# A shared tier: a directory that many hosts use, with no file locks and no common clock. A file is
# published whole, by a link or a rename, so a reader sees all of it or none.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//cache:__pkg__"],
    deps = [
        "//cache/io",
        "//cache/lmdb",
    ],
)
