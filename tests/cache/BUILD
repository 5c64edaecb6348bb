load("//tests:rules.bzl", "c_test", "python_test")

cc_library(
    name = "fixture",
    testonly = True,
    srcs = ["fixture.cc"],
    hdrs = ["fixture.h"],
    deps = [
        "//cache",
        "//tests/support",
        "@deps//:gtest",
        "@deps//:lmdb",
    ],
)

c_test(
    name = "local_test",
    deps = [":fixture"],
)

c_test(
    name = "faults_test",
    linkopts = ["-Wl,--wrap=pread,--wrap=mdb_txn_commit"],
    deps = [":fixture"],
)

c_test(
    name = "damage_test",
    deps = [":fixture"],
)

c_test(
    name = "secret_filter_test",
    deps = ["//base"],
)

c_test(
    name = "sealed_test",
    deps = [":fixture"],
)

python_test(name = "commands_test")

python_test(
    name = "foreign_test",
    data = ["//tests/fake:libcuda.so.1"],
)

python_test(name = "secrets_test")

python_test(name = "signing_test")

python_test(
    name = "silent_damage_test",
    data = ["//tests/fake:libcuda.so.1"],
)
