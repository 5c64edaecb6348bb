# Records a step for many ranks on one GPU. The step only marks where its collectives belong, and
# they are put into the plan afterwards. Until then stand-ins run, so nothing here calls NCCL.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = [
        "//aot/record/stops:__pkg__",
        "//aot/record/verify:__pkg__",
    ],
    deps = [
        "//aot/passes",
        "//aot/record/capture",
    ],
    alwayslink = True,
)
