# Finds what a kernel's parameters are, from mangled names, debug information and PTX, so that launches
# can be checked. Whatever can't be shown is left unknown, which is always safe (prototype.h).
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    # For GCC's demangler alone, which is plain C.
    linkopts = ["-l:libsupc++.a"],
    visibility = [
        "//aot:__subpackages__",
        "//tests:__subpackages__",
        "//tools/command/inspect:__pkg__",
    ],
    deps = [
        "//base",
        "//bundle",
    ],
)
