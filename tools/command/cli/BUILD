# What every subcommand uses: options, help, completion, and output. Results go to stdout and all else
# to stderr. No control character in a name, and no secret key, reaches either.

cc_library(
    name = "cli",
    srcs = glob(["*.c"]),
    hdrs = glob(["*.h"]),
    visibility = ["//tools/command:__subpackages__"],
    deps = ["//loader"],
)
