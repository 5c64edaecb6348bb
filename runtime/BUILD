# Turns a validated plan into live CUDA graphs, and launches them. CUDA's libraries are opened at
# run time, a failed load leaves nothing allocated, and every wait for a rank has a time limit.
load("//tools/bazel:folder.bzl", "folder_library")

# For the fakes of these libraries.
cc_library(
    name = "library_headers",
    hdrs = [
        "cublaslt.h",
        "nccl.h",
    ],
    visibility = ["//tests/fake:__pkg__"],
    deps = [
        "//base",
        "@deps//:cuda_headers",
    ],
)

genrule(
    name = "confirm_code",
    srcs = ["confirm.ptx"],
    outs = ["confirm_code.c"],
    cmd = "$(location embed_confirm.sh) $(location @deps//:ptxas) $< >$@",
    tools = [
        "embed_confirm.sh",
        "@deps//:ptxas",
    ],
)

folder_library(
    srcs = ["confirm_code.c"],
    visibility = [
        "//aot:__subpackages__",
        "//loader:__pkg__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//base",
        "//bundle",
        "@deps//:cuda_headers",
    ],
)
