load("//tests:rules.bzl", "c_test", "python_test")

package(default_testonly = True)

cc_library(
    name = "fixture",
    srcs = ["fixture.cc"],
    hdrs = ["fixture.h"],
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
    srcs = ["any_driver_test.cc"],
    visibility = ["//tests/gpu:__pkg__"],
    deps = [":fixture"],
    alwayslink = True,
)

c_test(
    name = "loader_test",
    srcs = [
        "fault_test.cc",
        "graph_test.cc",
        "request_test.cc",
    ],
    deps = [
        ":any_driver",
        ":fake_fixture",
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
