load("@deps//:prefix.bzl", "PREFIX")
load(":bundles.bzl", "built_bundles")

package(default_visibility = ["//tests:__subpackages__"])

# A directory with a lock file for each manifest and the shared cache `shared`, built with no GPU.
built_bundles(
    name = "bundles",
    srcs = glob([
        "collectives/*",
        "features/*",
    ]) + ["//examples/regression:manifest"],
    toolkit = PREFIX,
)
