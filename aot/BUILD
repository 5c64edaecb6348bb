# Everything that makes a bundle. This folder builds a manifest's: build.c finds those that the cache
# lacks, and pipeline.c takes them through the stages. record/ makes one from a live CUDA graph.
#
# - A build needs no GPU, and one key always gives the same bytes. No path, host or time enters either.
# - A build that fails leaves the lock file as it was, and keeps what it finished in the cache.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//aot/compile",
        "//aot/manifest",
        "//aot/passes",
        "//base",
        "//bundle",
        "//cache",
        "//loader",
    ],
)
