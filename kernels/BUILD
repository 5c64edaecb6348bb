# The built-in kernels, which a manifest names as megaaot/NAME.cu. Their text is embedded in the
# compiler and is part of revisions, so even a new comment changes keys.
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
