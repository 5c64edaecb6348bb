# Loads a bundle and launches it, with tensors from files. No tensor's type is ever converted.

cc_library(
    name = "run",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//tests:__subpackages__",
        "//tools/command:__pkg__",
        "//tools/command/bench:__pkg__",
    ],
    deps = [
        "//loader",
        "//tools/command/cli",
    ],
)
