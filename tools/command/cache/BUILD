# The commands that look after the caches. One tier's failure, or one file's, doesn't stop the rest.

cc_library(
    name = "cache",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//tools/command:__pkg__"],
    deps = [
        "//cache",
        "//tools/command/cli",
    ],
)
