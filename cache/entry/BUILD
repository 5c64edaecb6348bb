# What both tiers store and list: entries, their signatures, and the index of read lists.
# A record is parsed only once it is trusted, and a part is decompressed only once its checksum holds.

cc_library(
    name = "entry",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//cache/lmdb:__pkg__"],
    deps = [
        "//base",
        "//bundle:key",
        "@deps//:sodium",
        "@deps//:zstd",
    ],
)
