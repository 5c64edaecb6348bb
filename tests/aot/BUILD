load("//tests:rules.bzl", "c_test", "python_test")

c_test(
    name = "aot_test",
    srcs = [
        "buckets_test.cc",
        "edges_test.cc",
        "gradients_test.cc",
        "layers_test.cc",
        "manifest_test.cc",
        "profile_test.cc",
        "sources_test.cc",
        "workers_test.cc",
    ],
    # The table of NVRTC's functions names each member after its function, as only C allows.
    copts = [
        "-Wno-changes-meaning",
        "-Wno-parentheses",
    ],
    deps = [
        "//aot/compile",
        "//aot/manifest",
        "//aot/passes",
        "//base",
    ],
)

c_test(
    name = "schedule_test",
    srcs = [
        "random_plans_test.cc",
        "schedule_fixture.cc",
        "schedule_fixture.h",
        "schedule_test.cc",
    ],
    deps = ["//aot/passes"],
)

python_test(
    name = "language_test",
    data = [
        "//examples/gpt2:gpt2.yaml",
        "//examples/gpt2:train",
        "//tests/fake:libcublasLt.so.13",
        "//tests/fake:libcuda.so.1",
        "//tests/programs:gpt2_small",
        "//tests/programs:launches",
    ],
)

exports_files(["checks.py"])

[
    python_test(
        name = name,
        data = ["checks.py"],
    )
    for name in [
        "prototypes_test",
        "zeroing_test",
    ]
]
