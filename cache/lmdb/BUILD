# Entries as rows of an LMDB file, which is the format of both tiers. LMDB trusts its file and
# crashes on a damaged one, so no page reaches it before every bound in that page has been checked.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//cache/local:__pkg__",
        "//cache/shared:__pkg__",
    ],
    deps = [
        "//cache/entry",
        "@deps//:lmdb",
    ],
)
