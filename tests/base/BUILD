load("//tests:rules.bzl", "c_test")

c_test(
    name = "base_test",
    srcs = [
        "document_test.cc",
        "values_test.cc",
    ],
    deps = ["//base"],
)
