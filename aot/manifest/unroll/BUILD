# Turns the model and one combination of its values into flat lists of tensors and steps. It needs no
# machine code, and never changes the model, which all the combinations share.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//aot/manifest:__pkg__",
        "//aot/manifest/lower:__pkg__",
    ],
    deps = ["//aot/manifest/model"],
)
