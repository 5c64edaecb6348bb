exports_files(["triton_driver.py"])

genrule(
    name = "triton_text",
    srcs = ["triton_driver.py"],
    outs = ["triton_text.c"],
    cmd = "(echo 'const char triton_driver[] = {'; od -An -v -td1 $< | sed 's/[0-9]\\b/&,/g'; echo '0};') >$@",
)

genrule(
    name = "stand_in_files",
    srcs = glob(["stand_ins/*.cuh"]),
    outs = ["stand_in_files.c"],
    cmd = "$(location embed.sh) stand_in_files $(SRCS) >$@",
    tools = ["embed.sh"],
)

# All that a manifest's reader needs of this folder.
cc_library(
    name = "source_kind",
    srcs = ["source_kind.c"],
    hdrs = ["source_kind.h"],
    visibility = ["//aot/manifest:__pkg__"],
)

cc_library(
    name = "compile",
    srcs = glob(
        ["*.c"],
        exclude = ["source_kind.c"],
    ) + [
        "stand_in_files.c",
        "triton_text.c",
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
        "@deps//:zstd",
    ],
)
