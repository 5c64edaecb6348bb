"""Exposes the libraries of the environment that ./dev installs. Nothing is downloaded."""

_STATIC = {
    "lmdb": ["lmdb.h"],
    "lz4": ["lz4.h"],
    "sodium": ["sodium.h", "sodium"],
    "xxhash": ["xxhash.h"],
    "yaml": ["yaml.h"],
    "zstd": ["zstd.h", "zstd_errors.h"],
}

_LIBRARY = """
cc_library(
    name = "{name}",
    srcs = ["{name}/lib{name}.a"],
    hdrs = glob(["{name}/include/**"]),
    includes = ["{name}/include"],
    linkopts = ["-pthread"],
)
"""

_REST = """
cc_library(
    name = "cuda_headers",
    hdrs = glob(["cuda/include/*.h", "cuda/include/crt/*.h"]),
    includes = ["cuda/include"],
)

cc_library(
    name = "nvtx",
    hdrs = glob(["cuda/include/nvtx3/**/*.h"]),
    includes = ["cuda/include"],
)

# Only the macros that decode UTF-8 and UTF-16 are used, so nothing is linked.
cc_library(
    name = "icu_headers",
    hdrs = glob(["icu/include/unicode/*.h"]),
    includes = ["icu/include"],
)

# Links against the driver, which the machine that runs the program supplies.
cc_library(
    name = "cuda_driver",
    linkopts = ["-L{cuda}/lib/stubs", "-lcuda"],
    deps = [":cuda_headers"],
)

# For building our own kernel. The product opens NVRTC at run time.
cc_library(
    name = "nvrtc",
    linkopts = ["-L{prefix}/lib", "-lnvrtc", "-Wl,-rpath,{prefix}/lib"],
    deps = [":cuda_headers"],
)

# PyTorch's core, for the tests' simulated GPU.
cc_library(
    name = "c10",
    hdrs = glob(["torch/include/**/*.h"]),
    includes = ["torch/include"],
    linkopts = ["-L{prefix}/lib", "-lc10", "-Wl,-rpath,{prefix}/lib"],
)

exports_files(["fatbinary", "ptxas"])

cc_library(
    name = "gtest",
    hdrs = glob(["gtest/include/**"]),
    includes = ["gtest/include"],
    linkopts = ["-L{prefix}/lib", "-lgtest_main", "-lgtest", "-Wl,-rpath,{prefix}/lib", "-pthread"],
)
"""

def _prefix_repository(ctx):
    prefix = ctx.os.environ.get("MEGAAOT_PREFIX") or fail("run Bazel through ./dev bazel")
    cuda = prefix + "/targets/x86_64-linux"
    build = ['package(default_visibility = ["//visibility:public"])']
    for name, headers in _STATIC.items():
        ctx.symlink("%s/lib/lib%s.a" % (prefix, name), "%s/lib%s.a" % (name, name))
        for header in headers:
            ctx.symlink("%s/include/%s" % (prefix, header), "%s/include/%s" % (name, header))
        build.append(_LIBRARY.format(name = name))
    ctx.symlink(prefix + "/include/gtest", "gtest/include/gtest")
    ctx.symlink(prefix + "/include/unicode", "icu/include/unicode")
    for folder in ["c10", "torch/headeronly"]:
        ctx.symlink("%s/include/%s" % (prefix, folder), "torch/include/" + folder)
    ctx.symlink(cuda + "/include", "cuda/include")
    for tool in ["fatbinary", "ptxas"]:
        ctx.symlink("%s/bin/%s" % (prefix, tool), tool)
    build.append(_REST.format(prefix = prefix, cuda = cuda))
    ctx.file("BUILD", "\n".join(build))
    ctx.file("prefix.bzl", "PREFIX = %r\n" % prefix)

prefix_repository = repository_rule(_prefix_repository, environ = ["MEGAAOT_PREFIX"], local = True)
