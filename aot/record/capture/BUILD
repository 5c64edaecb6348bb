# Reads a live CUDA graph into a plan, with the machine code and the constants that it uses. A node
# or an address that a later process could not reproduce is refused.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//aot/record/collectives:__pkg__"],
    deps = [
        "//aot/compile",
        "//aot/record:state",
    ],
    alwayslink = True,
)

cc_library(
    name = "cupti",
    hdrs = ["cupti.h"],
    visibility = ["//tests/fake:__pkg__"],
    deps = ["@deps//:cuda_headers"],
)
