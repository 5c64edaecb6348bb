filegroup(
    name = "tidy_configs",
    srcs = [
        ".clang-tidy",
        "//tests:.clang-tidy",
    ],
    visibility = ["//visibility:public"],
)

alias(
    name = "megaaot",
    actual = "//tools/command:megaaot",
    visibility = ["//visibility:public"],
)
