load("@deps//:prefix.bzl", "PREFIX")

cc_binary(
    name = "cache_timings",
    srcs = ["cache_timings.c"],
    deps = [
        "//base",
        "//bundle",
        "//cache",
        "//loader",
        "@deps//:zstd",
    ],
)

sh_binary(
    name = "cache",
    srcs = ["cache.sh"],
    data = [
        "kernels.cu",
        "large.yaml",
        "small.yaml",
        ":cache_timings",
        "//tools/command:megaaot",
    ],
    env = {"MEGAAOT_TOOLKIT": PREFIX},
)

sh_binary(
    name = "schedule",
    srcs = ["schedule.sh"],
    data = [
        "gpt_schedule.py",
        "//tools/command:megaaot",
    ],
    env = {"MEGAAOT_TOOLKIT": PREFIX},
)

sh_binary(
    name = "manifest_scaling",
    srcs = ["manifest_scaling.sh"],
    data = [
        "manifest_scaling.py",
        "//examples/gpt2:gpt2.yaml",
        "//tools/command:megaaot",
    ],
    env = {"MEGAAOT_TOOLKIT": PREFIX},
)
