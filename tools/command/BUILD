# The `megaaot` command. Each subcommand is a Command (cli/command.h) that main.c lists. Those that
# make bundles are here, and the others are in the folders below, all of which stand on cli.

cc_library(
    name = "rank_search",
    srcs = ["rank_search.c"],
    hdrs = ["rank_search.h"],
    visibility = ["//tests/command:__pkg__"],
    deps = ["//bundle"],
)

cc_binary(
    name = "megaaot",
    srcs = glob(
        [
            "*.c",
            "*.h",
        ],
        exclude = ["rank_search.*"],
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":rank_search",
        "//aot",
        "//aot/record",
        "//tools/command/bench",
        "//tools/command/cache",
        "//tools/command/cli",
        "//tools/command/doctor",
        "//tools/command/guard",
        "//tools/command/inspect",
        "//tools/command/run",
        "//tools/command/trace",
    ],
)
