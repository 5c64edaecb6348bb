load("//tests:rules.bzl", "python_test")

package(default_testonly = True)

cc_library(
    name = "synthetic",
    srcs = ["synthetic.c"],
    hdrs = ["synthetic.h"],
    deps = ["//cache"],
)

[cc_binary(
    name = name,
    srcs = [name + ".c"],
    deps = [
        ":synthetic",
        "//base",
        "//cache",
    ],
) for name in [
    "client",
    "stress",
]]

cc_binary(
    name = "tamper",
    srcs = ["tamper.c"],
    deps = ["//base"],
)

# They mount filesystems and act as other users, which a sandbox forbids.
[python_test(
    name = file.removesuffix(".py"),
    timeout = "long",
    data = [
        "conftest.py",
        ":client",
        ":stress",
        ":tamper",
        "//tests/promises:recording",
    ],
    tags = ["no-sandbox"],
) for file in glob(["*_test.py"])]
