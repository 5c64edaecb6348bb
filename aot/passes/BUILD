# Passes over a lowered plan: they infer its edges, overlap collectives with compute, and lay tensors
# out in memory. No pass reorders two nodes whose accesses conflict, and each takes time about in
# proportion to the plan's size.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//base",
        "//bundle",
    ],
)
