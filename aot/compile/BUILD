# Turns kernels' sources into cubins with no GPU: CUDA with NVRTC, PTX with ptxas, Triton with the
# user's Python. A compiler is given only text that was hashed, so a key covers all that it read, and
# it runs in a worker process, so a crash or a hang can be retried.
#
# The text of stand_ins/ and triton_driver/ is part of revisions: even a new comment changes keys.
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
