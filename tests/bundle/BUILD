load("//tests:rules.bzl", "c_test")

exports_files(["golden/module.cubin"])

c_test(
    name = "bundle_test",
    srcs = [
        "format_test.cc",
        "key_test.cc",
    ],
    data = glob(["golden/*"]),
    deps = ["//bundle"],
)
