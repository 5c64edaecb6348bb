# Entries as rows of an LMDB file, which is the format of both tiers. LMDB trusts its file and
# crashes on a damaged one, so no page reaches it before every bound in that page has been checked.

cc_library(
    name = "lmdb",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//cache/local:__pkg__",
        "//cache/shared:__pkg__",
    ],
    deps = [
        "//cache/entry",
        "@deps//:lmdb",
    ],
)
