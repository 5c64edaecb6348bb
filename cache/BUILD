cc_library(
    name = "cache",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//aot:__subpackages__",
        "//loader:__pkg__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//base",
        "//bundle:key",
        "@deps//:lmdb",
        "@deps//:sodium",
        "@deps//:zstd",
    ],
)
