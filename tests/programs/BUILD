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

filegroup(
    name = "launches",
    srcs = glob(["launches/*"]),
)

built_bundles(
    name = "launch_bundles",
    srcs = [":launches"],
    toolkit = PREFIX,
)

SMALL = "depth=6 heads=4 batch=4 sequence=128"

built_bundles(
    name = "gpt2_small",
    srcs = ["//examples/gpt2:gpt2.yaml"],
    locks = {
        "other": SMALL + " max_norm=0 fuse_gelu=false",
        "plain": SMALL,
        "twice": SMALL + " micro_batches=2",
    },
    toolkit = PREFIX,
)

built_bundles(
    name = "gpt2_124m",
    srcs = ["//examples/gpt2:gpt2.yaml"],
    locks = {
        "clipped": "",
        "sm_90a": "max_norm=0 --arch=sm_90a",
        "unclipped": "max_norm=0",
        "unfused": "max_norm=0 fuse_gelu=false",
    },
    tags = ["manual"],
    toolkit = PREFIX,
)

TINY = "depth=2 heads=4 key_heads=2 head_size=32 hidden=96 vocabulary=264 sequence=40 chunk=48 pad_token=9"

built_bundles(
    name = "llama_tiny",
    srcs = ["//examples/llama:llama.yaml"],
    locks = {
        "one": TINY,
        "several": TINY + " micro_batches=1,2 world_size=1,2",
        "unclipped": TINY + " max_norm=0",
    },
    toolkit = PREFIX,
)
