load("@deps//:prefix.bzl", "PREFIX")
load("//tests:rules.bzl", "c_test", "python_test")
load("//tests/programs:bundles.bzl", "built_bundles")

package(default_testonly = True)

cc_library(
    name = "fixture",
    srcs = ["fixture.cc"],
    hdrs = [
        "fixture.h",
        "matmul_fixture.h",
    ],
    data = ["//tests/programs:bundles"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//loader",
        "//tests/support",
    ],
)

cc_library(
    name = "fake_fixture",
    hdrs = ["fake_fixture.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":fixture",
        "//tests/fake:allocations",
        "//tests/fake:driver",
    ],
)

cc_library(
    name = "any_driver",
    srcs = [
        "any_driver_test.cc",
        "any_matmul_test.cc",
        "any_mode_test.cc",
    ],
    visibility = ["//tests/gpu:__pkg__"],
    deps = [":fixture"],
    alwayslink = True,
)

c_test(
    name = "loader_test",
    srcs = [
        "fault_test.cc",
        "graph_test.cc",
        "matmul_test.cc",
        "prefetch_test.cc",
        "request_test.cc",
        "sharing_test.cc",
        "tensor_map_test.cc",
    ],
    data = ["//tests/bundle:golden/module.cubin"],
    deps = [
        ":any_driver",
        ":fake_fixture",
        "//tests/fake:cublaslt",
    ],
)

c_test(
    name = "modes_test",
    data = [
        ":layered",
        "//tests/programs:gpt2_small",
        "//tests/programs:launch_bundles",
    ],
    deps = [
        ":fake_fixture",
        "//tests/fake:cublaslt",
    ],
)

built_bundles(
    name = "layered",
    srcs = [
        "layered.cu",
        "layered.yaml",
    ],
    toolkit = PREFIX,
)

python_test(
    name = "phases_test",
    data = [
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libnccl.so.2",
        "//tests/fake:libprofiler.so",
        "//tests/gpu:ranks.py",
        "//tests/programs:bundles",
        "//tests/promises:recording",
    ],
)

python_test(
    name = "programs_test",
    data = [
        "//examples/regression:train",
        "//loader:include/megaaot.h",
        "//loader:libmegaaot.a",
        "//loader:libmegaaot.so",
        "//tests/fake:libcuda.so.1",
        "//tests/programs:bundles",
    ],
)
