load("@deps//:prefix.bzl", "PREFIX")
load(":bundles.bzl", "built_bundles")

package(default_visibility = ["//tests:__subpackages__"])

# A directory with regression.lock, features.lock and the shared cache `shared`, built with no GPU.
built_bundles(
    name = "bundles",
    srcs = glob(["features/*"]) + ["//examples/regression:manifest"],
    toolkit = PREFIX,
)
