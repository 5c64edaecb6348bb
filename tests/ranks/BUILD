load("//tests:rules.bzl", "c_test", "python_test")

package(default_testonly = True)

exports_files([
    "any_groups_test.cc",
    "any_nccl_test.cc",
])

cc_library(
    name = "fixture",
    srcs = [
        "fixture.cc",
        "mesh_fixture.cc",
    ],
    hdrs = [
        "fixture.h",
        "mesh_fixture.h",
    ],
    data = ["//tools/command:megaaot"],
    visibility = [
        "//tests/gpu:__pkg__",
        "//tests/record:__pkg__",
    ],
    deps = [
        "//aot/record",
        "//tests/support",
    ],
)

c_test(
    name = "ranks_test",
    srcs = [
        "agree_test.cc",
        "any_groups_test.cc",
        "any_nccl_test.cc",
        "confirm_test.cc",
        "exit_test.cc",
        "fake_fixture.h",
        "fault_test.cc",
        "groups_test.cc",
        "modes_test.cc",
        "reads_test.cc",
        "roll_call_test.cc",
    ],
    data = [
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libcupti.so.13",
    ],
    shard_count = 4,
    deps = [
        ":fixture",
        "//tests/fake:allocations",
        "//tests/fake:driver",
        "//tests/fake:nccl",
    ],
)

cc_binary(
    name = "unwary_trainer",
    srcs = ["unwary_trainer.c"],
    visibility = ["//tests/gpu:__pkg__"],
    deps = [
        "//loader:static",
        "@deps//:cuda_driver",
    ],
)

python_test(
    name = "command_test",
    data = [
        ":unwary_trainer",
        "//examples/regression:train_parallel",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libnccl.so.2",
        "//tests/gpu:dead_peer.py",
        "//tests/gpu:ranks.py",
        "//tests/programs:bundles",
    ],
)

python_test(
    name = "adapter_test",
    data = [
        "simulated_ranks.py",
        "//tests/fake:libnccl.so.2",
        "//tests/gpu:dead_peer.py",
        "//tests/gpu:ranks.py",
        "//tests/gpu:unwary_trainer.py",
        "//tests/python:simulated_gpu",
    ],
)
