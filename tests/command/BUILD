load("//tests:rules.bzl", "c_test", "python_test")

cc_binary(
    name = "libscripted_nvrtc.so",
    testonly = True,
    srcs = ["scripted_nvrtc.c"],
    linkopts = ["-ldl"],
    linkshared = True,
    deps = ["@deps//:cuda_headers"],
)

[
    python_test(
        name = name,
        data = [
            "helpers.py",
            ":libscripted_nvrtc.so",
        ],
    )
    for name in [
        "build_test",
        "kernels_test",
        "key_test",
        "select_test",
    ]
]

c_test(
    name = "npy_test",
    deps = ["//tools/command:npy"],
)

python_test(name = "safety_test")
