# Filesystem work that may fail for a moment or hang for ever. Every wait here has a deadline.

cc_library(
    name = "io",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//cache/local:__pkg__",
        "//cache/shared:__pkg__",
    ],
    deps = ["//base"],
)
