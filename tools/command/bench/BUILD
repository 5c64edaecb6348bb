# Times a bundle, and compares two timings. A run wins only if what it requested was observed.

cc_library(
    name = "bench",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//tools/command:__pkg__"],
    deps = [
        "//aot/compile",
        "//aot/receipt",
        "//tools/command/cli",
        "//tools/command/run",
    ],
)
