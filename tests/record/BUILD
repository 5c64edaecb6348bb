load("//tests:rules.bzl", "NEWEST_TORCH_ENV", "c_test", "python_test")

exports_files(["any_stops_test.cc"])

c_test(
    name = "compare_test",
    srcs = [
        "compare_test.cc",
        "summary_of.h",
    ],
    deps = ["//aot/record"],
)

c_test(
    name = "marks_test",
    data = ["//tests/fake:libcupti.so.13"],
    deps = [
        "//aot/record",
        "//tests/loader:fake_fixture",
    ],
)

c_test(
    name = "old_driver_test",
    srcs = [
        "old_driver_test.cc",
        "watching_fixture.h",
    ],
    data = ["//tests/fake:libcupti.so.13"],
    linkopts = ["-Wl,--wrap=dlsym"],
    deps = [
        "//aot/record",
        "//tests/loader:fake_fixture",
    ],
)

c_test(
    name = "prune_cubin_test",
    deps = [
        "//aot/compile",
        "//aot/record",
        "//tests/fake:allocations",
    ],
)

cc_binary(
    name = "prune_file",
    srcs = ["prune_file.c"],
    visibility = ["//tests/gpu:__pkg__"],
    deps = ["//aot/record"],
)

python_test(
    name = "newest_cubins_test",
    size = "large",
    data = [":prune_file"],
    env = NEWEST_TORCH_ENV,
)

c_test(
    name = "recorder_test",
    srcs = [
        "attributes_test.cc",
        "cuts_test.cc",
        "prune_test.cc",
        "reads_test.cc",
        "recorder_fixture.h",
        "recorder_test.cc",
        "watching_fixture.h",
    ],
    data = [
        "//tests/bundle:golden/module.cubin",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libcupti.so.13",
        "//tools/command:megaaot",
    ],
    deps = [
        "//aot/record",
        "//tests/loader:fake_fixture",
    ],
)

c_test(
    name = "saved_test",
    srcs = [
        "saved_test.cc",
        "watching_fixture.h",
    ],
    data = [
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libcupti.so.13",
        "//tools/command:megaaot",
    ],
    deps = [
        "//aot/record",
        "//tests/loader:fake_fixture",
    ],
)

cc_library(
    name = "stops_fixture",
    testonly = True,
    hdrs = ["stops_fixture.h"],
    visibility = ["//tests/gpu:__pkg__"],
    deps = ["//tests/ranks:fixture"],
)

c_test(
    name = "stops_test",
    srcs = [
        "any_stops_test.cc",
        "roll_call_stops_test.cc",
        "stops_test.cc",
    ],
    data = [
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libcupti.so.13",
    ],
    deps = [
        ":stops_fixture",
        "//tests/fake:allocations",
        "//tests/fake:driver",
        "//tests/fake:nccl",
    ],
)

c_test(
    name = "summary_test",
    srcs = [
        "summary_of.h",
        "summary_test.cc",
    ],
    deps = ["//aot/record"],
)

python_test(
    name = "command_test",
    data = [
        "//tests/fake:libcuda.so.1",
        "//tests/programs:bundles",
    ],
)

python_test(name = "played_files_test")

python_test(
    name = "stops_command_test",
    data = ["//tests/promises:recording"],
)
