# Bytes under keys, in one local tier and any number of shared ones. It knows nothing of CUDA.
# An entry never changes, and is checked before it is used. So a fault in a tier can cost time, but
# never gives a wrong result, and no wait outlasts its deadline.
#
# This folder joins the tiers. Below it, one way: local and shared, then lmdb, then entry and io.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//aot:__subpackages__",
        "//loader:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//cache/local",
        "//cache/shared",
    ],
)
