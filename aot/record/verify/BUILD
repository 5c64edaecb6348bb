# Shows that a recording does what the plain step does, before it is stored. Both run from one state
# on the same inputs, the recording in a fresh process, and all that they write is compared.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//aot/record:__pkg__"],
    deps = [
        "//aot/record/collectives",
        "//aot/record/prune",
    ],
)
