load("@megaaot//:bundle.bzl", "megaaot_bundle")

megaaot_bundle(
    name = "scale",
    srcs = ["scale.cu"],
    arch = [
        "sm_80",
        "sm_90",
    ],
    manifest = "scale.yaml",
    shards = 2,
    toolkit = "@cuda",
    values = {"count": [
        1024,
        4096,
    ]},
)
