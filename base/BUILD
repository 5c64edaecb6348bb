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
        "@deps//:nvtx",
        "@deps//:xxhash",
        "@deps//:yaml",
    ],
)
