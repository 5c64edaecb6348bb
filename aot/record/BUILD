# The recorder (megaaot_aot.h) turns a live CUDA graph into a bundle. A recording is never
# relocated, holds no weights or data, and is stored only once it has been verified.
#
# Each part may use only those before it: :state, capture/, collectives/, stops/, prune/, verify/,
# :record.

exports_files(["include/megaaot_aot.h"])

cc_library(
    name = "state",
    srcs = [
        "allocator.c",
        "state.c",
    ],
    hdrs = glob([
        "*.h",
        "include/*.h",
    ]),
    includes = ["include"],
    visibility = [
        "//aot/receipt:__pkg__",
        "//aot/record/capture:__pkg__",
    ],
    deps = ["//loader"],
    alwayslink = True,
)

cc_library(
    name = "record",
    srcs = [
        "recording.c",
        "write_lock.c",
    ],
    visibility = [
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//aot",
        "//aot/record/stops",
        "//aot/record/verify",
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
        "//aot/receipt",
        "//loader:exports.lds",
    ],
)
