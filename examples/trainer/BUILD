# The trainer in C that the manifests' examples share. It uses only megaaot.h and the driver.
cc_library(
    name = "trainer",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//examples:__subpackages__"],
    deps = [
        "//loader:static",
        "@deps//:cuda_driver",
    ],
)
