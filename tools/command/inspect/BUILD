# Shows what a bundle holds. It needs no GPU.

cc_library(
    name = "inspect",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//tools/command:__pkg__"],
    deps = [
        "//aot/compile",
        "//aot/passes",
        "//tools/command/cli",
    ],
)
