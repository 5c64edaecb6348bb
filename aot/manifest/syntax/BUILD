# The small language inside a manifest's scalars: words, symbols and expressions. It knows nothing of
# tensors or steps. An expression refers to a field by its position, so it must be evaluated with
# fields in the order that it was parsed with.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//aot/manifest/model:__pkg__"],
    deps = [
        "//base",
        "//bundle",
    ],
)
