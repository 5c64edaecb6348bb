# The front end for manifests: from a YAML file to a plan's tensors and nodes, with no GPU.
#
#   read  ->  unroll  ->  lower      all three use model, and model uses syntax
#
# Work goes one way, and each folder's `visibility` enforces it. Every mistake is reported with its
# file, line and column, by the earliest stage that can see it.
cc_library(
    name = "manifest",
    visibility = [
        "//aot:__pkg__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//aot/manifest/lower",
        "//aot/manifest/read",
        "//aot/manifest/unroll",
    ],
)
