# The types that hold a manifest in memory, and its canonical text. Whatever changes a bundle must be
# in that text (describe.c), or two different programs would share a key.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//aot/manifest:__subpackages__"],
    deps = [
        "//aot/manifest/syntax",
        "//aot/passes",
        "//aot/prototype",
    ],
)
