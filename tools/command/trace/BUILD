# Turns event logs into a timeline. A log may be cut short or damaged, so any field may be missing.

cc_library(
    name = "trace",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//tools/command:__pkg__"],
    deps = ["//tools/command/cli"],
)
