load("@deps//:prefix.bzl", "PREFIX")
load("//tests:rules.bzl", "c_test")
load("//tests/programs:bundles.bzl", "built_bundles")

# --config=fuzz links this into every program.
cc_library(
    name = "coverage",
    srcs = ["coverage.c"],
    hdrs = ["coverage.h"],
    visibility = ["//visibility:public"],
    alwayslink = True,
)

cc_library(
    name = "engine",
    testonly = True,
    srcs = glob(
        ["*.c"],
        exclude = [
            "coverage.c",
            "main.c",
        ],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        ":coverage",
        "//aot",
        "//aot/compile",
        "//aot/manifest",
        "//aot/passes",
        "//aot/prototype",
        "//base",
        "//bundle",
        "//cache",
        "//loader",
        "//tools/command/run",
        "@deps//:lmdb",
        "@deps//:zstd",
    ],
)

cc_binary(
    name = "fuzz",
    testonly = True,
    srcs = ["main.c"],
    data = [":samples"],
    deps = [":engine"],
)

built_bundles(
    name = "bundles",
    srcs = ["samples/layers.yaml"],
    toolkit = PREFIX,
)

filegroup(
    name = "samples",
    srcs = glob(["samples/*"]) + [
        ":bundles",
        "//examples/regression:manifest",
        "//tests/programs:bundles",
        "//tests/programs:collectives",
        "//tests/programs:launch_bundles",
        "//tests/programs:launches",
    ],
)

c_test(
    name = "fuzz_test",
    srcs = [
        "findings_test.cc",
        "fuzz_test.cc",
    ],
    data = [":samples"],
    deps = [":engine"],
)
