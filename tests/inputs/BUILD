load("//tests:rules.bzl", "c_test", "python_test")

python_test(name = "saved_test")

python_test(name = "names_test")

python_test(name = "limits_command_test")

c_test(
    name = "limits_test",
    # The table of NVRTC's functions names each member after its function, as only C allows.
    copts = [
        "-Wno-changes-meaning",
        "-Wno-parentheses",
    ],
    deps = [
        "//aot/compile",
        "//aot/manifest",
        "//cache",
        "//loader",
    ],
)

python_test(
    name = "npy_test",
    data = ["//tests/fake:libcuda.so.1"],
)
