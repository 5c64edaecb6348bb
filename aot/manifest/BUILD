cc_library(
    name = "manifest",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//aot/compile:source_kind",
        "//aot/passes",
        "//aot/prototype",
        "//base",
        "//bundle",
        "//kernels",
    ],
)
