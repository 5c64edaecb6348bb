filegroup(
    name = "sources",
    srcs = glob([
        "*.cu",
        "*.cuh",
    ]),
    visibility = ["//tests:__subpackages__"],
)

genrule(
    name = "texts",
    srcs = [":sources"],
    outs = ["embedded.c"],
    cmd = "$(location embed.sh) $$(printf '%s\\n' $(SRCS) | grep '[.]cu$$') >$@",
    tools = ["embed.sh"],
)

cc_library(
    name = "kernels",
    srcs = ["embedded.c"],
    hdrs = ["embedded.h"],
    visibility = ["//aot:__subpackages__"],
)
