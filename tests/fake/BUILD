package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

exports_files(["cpu_kernels.h"])

# A program gets it for its driver by having this folder on LD_LIBRARY_PATH.
cc_binary(
    name = "libcuda.so.1",
    srcs = [
        "confirm.cc",
        "cpu_kernels.cc",
        "cpu_kernels.h",
        "driver.cc",
        "driver.h",
        "graph.cc",
        "library.cc",
        "measuring.cc",
        "plain.cc",
        "recording.cc",
        "side_by_side.cc",
        "streams.cc",
    ],
    linkopts = [
        "-ldl",
        "-Wl,-soname,libcuda.so.1",
    ],
    linkshared = True,
    deps = ["//aot/record/capture:cupti"],
)

# A test gets it by linking this.
cc_library(
    name = "driver",
    srcs = [":libcuda.so.1"],
    hdrs = ["driver.h"],
    deps = ["//aot/record/capture:cupti"],
)

cc_binary(
    name = "libcupti.so.13",
    srcs = ["cupti.cc"],
    linkopts = ["-Wl,-soname,libcupti.so.13"],
    linkshared = True,
    deps = [":driver"],
)

cc_binary(
    name = "libnccl.so.2",
    srcs = [
        "nccl.cc",
        "nccl.h",
        "nccl_numbers.cc",
        "nccl_numbers.h",
    ],
    linkopts = ["-Wl,-soname,libnccl.so.2"],
    linkshared = True,
    deps = [
        ":driver",
        "//runtime:library_headers",
    ],
)

cc_library(
    name = "nccl",
    srcs = [":libnccl.so.2"],
    hdrs = ["nccl.h"],
    deps = [":driver"],
)

cc_binary(
    name = "libcublasLt.so.13",
    srcs = [
        "cublaslt.cc",
        "cublaslt.h",
    ],
    linkopts = ["-Wl,-soname,libcublasLt.so.13"],
    linkshared = True,
    deps = [
        ":driver",
        "//runtime:library_headers",
    ],
)

cc_library(
    name = "cublaslt",
    srcs = [":libcublasLt.so.13"],
    hdrs = ["cublaslt.h"],
    deps = [":driver"],
)

cc_binary(
    name = "libprofiler.so",
    srcs = ["profiler.cc"],
    linkshared = True,
    deps = ["@deps//:nvtx"],
)

cc_library(
    name = "allocations",
    srcs = ["allocations.cc"],
    hdrs = ["allocations.h"],
    linkopts = ["-Wl,--wrap=" + name for name in [
        "calloc",
        "free",
        "malloc",
        "posix_memalign",
        "realloc",
        "__strdup",
    ]],
    alwayslink = True,
)

cc_library(
    name = "threads",
    srcs = ["threads.cc"],
    hdrs = ["threads.h"],
    linkopts = ["-Wl,--wrap=pthread_create"],
    alwayslink = True,
)
