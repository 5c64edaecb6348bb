# Says what is wrong with this machine's setup. It repairs nothing, and never waits past the timeout.

cc_library(
    name = "doctor",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//tools/command:__pkg__"],
    deps = [
        "//aot/compile",
        "//cache",
        "//runtime",
        "//tools/command/cli",
    ],
)
