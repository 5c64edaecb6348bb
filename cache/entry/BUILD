# What both tiers store and list: entries, their signatures, and the index of read lists.
# A record is parsed only once it is trusted, and a part is decompressed only once its checksum holds.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//cache/lmdb:__pkg__"],
    deps = [
        "//base",
        "//bundle:key",
        "@deps//:sodium",
        "@deps//:zstd",
    ],
)
