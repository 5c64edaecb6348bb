package(default_testonly = True)

cc_binary(
    name = "record",
    srcs = ["record.cc"],
    deps = [
        "//aot/record",
        "//tests/fake:driver",
    ],
)

filegroup(
    name = "recording",
    srcs = [
        "recording.py",
        ":record",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libcupti.so.13",
    ],
    visibility = ["//tests/command:__pkg__"],
)
