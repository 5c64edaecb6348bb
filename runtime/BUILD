# For the fakes of these libraries.
cc_library(
    name = "library_headers",
    hdrs = [
        "cublaslt.h",
        "nccl.h",
    ],
    visibility = ["//tests/fake:__pkg__"],
    deps = [
        "//base",
        "@deps//:cuda_headers",
    ],
)

cc_library(
    name = "runtime",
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
        "//bundle",
        "@deps//:cuda_headers",
    ],
)
