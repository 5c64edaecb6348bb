workspace(name = "megaaot")

# Stand-ins for the rules that Bazel would otherwise download.
local_repository(
    name = "rules_cc",
    path = "third_party/bazel/rules_cc",
)

local_repository(
    name = "bazel_skylib",
    path = "third_party/bazel/skylib",
)

local_repository(
    name = "rules_python",
    path = "third_party/bazel/rules_python",
)

load("//tools/bazel:prefix.bzl", "prefix_repository")

prefix_repository(name = "deps")
