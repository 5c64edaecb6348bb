cc_library(
    name = "aot",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//aot/compile",
        "//aot/manifest",
        "//aot/passes",
        "//base",
        "//bundle",
        "//cache",
        "//loader",
    ],
)
