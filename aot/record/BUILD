exports_files(["include/megaaot_aot.h"])

cc_library(
    name = "cupti",
    hdrs = ["cupti.h"],
    visibility = ["//tests/fake:__pkg__"],
    deps = ["@deps//:cuda_headers"],
)

cc_library(
    name = "record",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]) + ["include/megaaot_aot.h"],
    includes = ["include"],
    visibility = [
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//aot",
        "//aot/compile",
        "//aot/passes",
        "//base",
        "//bundle",
        "//cache",
        "//loader",
        "//runtime",
    ],
    alwayslink = True,
)

cc_binary(
    name = "libmegaaot_aot.so",
    linkopts = [
        "-Wl,--version-script=$(location //loader:exports.lds)",
        "-Wl,-soname,libmegaaot_aot.so.1",
        "-Wl,-z,defs",
        # CUPTI, and a thread that is stuck on a dead mount, may outlive a dlclose.
        "-Wl,-z,nodelete",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        ":record",
        "//loader:exports.lds",
    ],
)
