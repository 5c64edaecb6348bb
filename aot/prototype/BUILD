cc_library(
    name = "prototype",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    # For GCC's demangler alone, which is plain C.
    linkopts = ["-l:libsupc++.a"],
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//base",
        "//bundle",
    ],
)
