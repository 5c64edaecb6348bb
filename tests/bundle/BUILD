load("//tests:rules.bzl", "c_test")

exports_files(["golden/module.cubin"])

c_test(
    name = "bundle_test",
    srcs = [
        "collective_test.cc",
        "format_test.cc",
        "key_test.cc",
    ],
    data = glob(["golden/*"]),
    deps = ["//bundle"],
)
