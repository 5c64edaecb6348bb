# Turns a manifest's file into the model. Every name is resolved here, and no expression is evaluated,
# so one reading serves every combination of values.
cc_library(
    name = "read",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//aot/manifest:__pkg__"],
    deps = [
        "//aot/compile:source_kind",
        "//aot/manifest/model",
        "//kernels",
    ],
)
