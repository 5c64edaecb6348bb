# The public API (megaaot.h): from a request, through the caches, to a loaded bundle. It holds no
# compiler. With several ranks, a load succeeds on all or on none.

load("//tools/bazel:archive.bzl", "sealed_archive")
load("//tools/bazel:folder.bzl", "folder_library")

exports_files([
    "exports.lds",
    "include/megaaot.h",
])

cc_library(
    name = "header",
    hdrs = ["include/megaaot.h"],
    includes = ["include"],
)

folder_library(
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        ":header",
        "//base",
        "//bundle",
        "//cache",
        "//runtime",
    ],
    alwayslink = True,
)

cc_binary(
    name = "libmegaaot.so",
    linkopts = [
        "-Wl,--version-script=$(location exports.lds)",
        "-Wl,-soname,libmegaaot.so.1",
        "-Wl,-z,defs",
        # A thread that is stuck on a dead mount may outlive a dlclose.
        "-Wl,-z,nodelete",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        "exports.lds",
        ":loader",
    ],
)

sealed_archive(
    name = "archive",
    out = "libmegaaot.a",
    library = ":loader",
    visibility = ["//visibility:public"],
)

# What a trainer depends on.
cc_library(
    name = "static",
    srcs = ["libmegaaot.a"],
    linkopts = [
        "-ldl",
        "-lm",
        "-pthread",
    ],
    visibility = ["//visibility:public"],
    deps = [":header"],
)
