cc_library(
    name = "base",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    linkopts = [
        "-ldl",
        "-lm",
        "-pthread",
    ],
    visibility = ["//:__subpackages__"],
    deps = [
        "@deps//:xxhash",
        "@deps//:yaml",
    ],
)
