# A fuzz target for each parser of megaaot's own. libFuzzer needs Clang, so they run only under
# --config=fuzz. What they have found stays as a plain test.

load("@deps//:prefix.bzl", "PREFIX")
load("//tests:rules.bzl", "c_test", "python_test")
load("//tests/programs:bundles.bzl", "built_bundles")

config_setting(
    name = "under_clang",
    define_values = {"fuzzer": "libfuzzer"},
)

constraint_setting(name = "fuzz_engine")

# No platform has this, so Bazel skips the targets that ask for it.
constraint_value(
    name = "has_libfuzzer",
    constraint_setting = ":fuzz_engine",
)

# Every build compiles the targets, so that they keep up with the code.
cc_library(
    name = "targets",
    testonly = True,
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    deps = [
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
    alwayslink = True,
)

cc_binary(
    name = "fuzz",
    testonly = True,
    data = [
        "text.dict",
        ":samples",
    ],
    linkopts = ["-fsanitize=fuzzer"],
    target_compatible_with = select({
        ":under_clang": [],
        "//conditions:default": [":has_libfuzzer"],
    }),
    deps = [":targets"],
)

built_bundles(
    name = "bundles",
    srcs = ["samples/layers.yaml"],
    toolkit = PREFIX,
)

filegroup(
    name = "samples",
    testonly = True,
    srcs = glob(["samples/*"]) + [
        ":bundles",
        "//examples/regression:manifest",
        "//tests/programs:bundles",
        "//tests/programs:collectives",
        "//tests/programs:launch_bundles",
        "//tests/programs:launches",
        "//tests/promises:bundle_with_stops",
    ],
)

python_test(
    name = "fuzz_test",
    data = [":fuzz"],
    tags = ["fuzz"],
)

c_test(
    name = "findings_test",
    deps = [
        "//aot/manifest",
        "//bundle",
    ],
)
