cc_library(
    name = "support",
    hdrs = ["support.h"],
    deps = [
        "//loader:static",
        "@deps//:cuda_driver",
    ],
)

cc_binary(
    name = "empty",
    srcs = ["empty.c"],
    deps = [":support"],
)

cc_binary(
    name = "loads",
    srcs = ["loads.c"],
    deps = [":support"],
)

cc_binary(
    name = "launches",
    srcs = ["launches.c"],
    linkopts = ["-Wl,--wrap=" + name for name in [
        "calloc",
        "malloc",
        "posix_memalign",
        "realloc",
    ]],
    deps = [":support"],
)

filegroup(
    name = "scripts",
    srcs = glob(["*.py"]),
    visibility = ["//tests:__subpackages__"],
)

# All that the benchmarks need in a GPU pack.
filegroup(
    name = "gpu",
    srcs = glob([
        "*.cu",
        "*.py",
        "*.yaml",
    ]) + [
        ":empty",
        ":launches",
        ":loads",
        "//examples/gpt2:gpt2.yaml",
        "//examples/llama:llama.yaml",
    ],
    visibility = ["//tests:__subpackages__"],
)
