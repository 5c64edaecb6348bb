# What every subcommand uses: options, help, completion, and output. Results go to stdout and all else
# to stderr. No control character in a name, and no secret key, reaches either.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//tools/command:__subpackages__"],
    deps = ["//loader"],
)
