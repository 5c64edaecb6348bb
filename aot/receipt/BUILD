# The one writer of receipts, which the command and the Python package both call.

cc_library(
    name = "receipt",
    srcs = ["receipt.c"],
    hdrs = ["receipt.h"],
    visibility = [
        "//aot/record:__pkg__",
        "//tools/command/bench:__pkg__",
    ],
    deps = ["//aot/record:state"],
    alwayslink = True,
)
