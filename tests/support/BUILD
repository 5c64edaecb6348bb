package(default_visibility = ["//tests:__subpackages__"])

exports_files(["pytest.sh"])

cc_library(
    name = "support",
    testonly = True,
    srcs = ["support.cc"],
    hdrs = ["support.h"],
    deps = [
        "//base",
        "@deps//:gtest",
    ],
)
