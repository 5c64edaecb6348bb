# Turns unrolled steps and compiled kernels into a plan's nodes. It holds the checks that need machine
# code or a view of all the graphs. Edges and most addresses are left to aot/passes.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//aot/manifest:__pkg__"],
    deps = ["//aot/manifest/unroll"],
)
