# Turns a manifest's file into the model. Every name is resolved here, and no expression is evaluated,
# so one reading serves every combination of values.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//aot/manifest:__pkg__"],
    deps = [
        "//aot/compile:source_kind",
        "//aot/manifest/model",
        "//kernels",
    ],
)
