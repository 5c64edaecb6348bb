[
    genrule(
        name = table,
        srcs = glob([pattern]),
        outs = [table + ".c"],
        cmd = "$(location embed.sh) %s $(SRCS) >$@" % table,
        tools = ["embed.sh"],
    )
    for table, pattern in [
        ("stand_in_files", "stand_ins/*.cuh"),
        ("triton_driver_files", "triton_driver/*.py"),
    ]
]

# All that a manifest's reader needs of this folder.
cc_library(
    name = "source_kind",
    srcs = ["source_kind.c"],
    hdrs = ["source_kind.h"],
    visibility = ["//aot/manifest/read:__pkg__"],
)

cc_library(
    name = "compile",
    srcs = glob(
        ["*.c"],
        exclude = ["source_kind.c"],
    ) + [
        "stand_in_files.c",
        "triton_driver_files.c",
    ],
    hdrs = glob(["*.h"]),
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        ":source_kind",
        "//aot/prototype",
        "//base",
        "//bundle",
        "//cache",
        "@deps//:cuda_headers",
        "@deps//:lz4",
        "@deps//:zstd",
    ],
)
