# Notes where a captured step assumes a value or pauses for the host, and puts those stops in its
# plan. They add no node to the graph.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//aot/record:__pkg__"],
    deps = ["//aot/record/collectives"],
)
