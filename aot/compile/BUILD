cc_library(
    name = "compile",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//base",
        "//bundle",
        "//cache",
        "@deps//:cuda_headers",
    ],
)
