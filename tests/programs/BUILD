load("@deps//:prefix.bzl", "PREFIX")
load(":bundles.bzl", "built_bundles")

package(default_visibility = ["//tests:__subpackages__"])

filegroup(
    name = "collectives",
    srcs = glob(["collectives/*"]),
)

filegroup(
    name = "foreign",
    srcs = glob(["foreign/*"]),
)

# A directory with a lock file for each manifest and the shared cache `shared`, built with no GPU.
built_bundles(
    name = "bundles",
    srcs = glob(["features/*"]) + [
        ":collectives",
        "//examples/regression:manifest",
    ],
    toolkit = PREFIX,
)
