# Takes unused kernels out of a recording's cubins, by editing their ELF. No byte of code changes,
# and a cubin that holds anything unknown is left whole. It needs no GPU.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//aot/record/verify:__pkg__"],
    deps = ["//bundle"],
)
