load("//tests:rules.bzl", "c_test", "python_test")

exports_files([
    "helpers.py",
    "terminal.py",
])

cc_binary(
    name = "libscripted_nvrtc.so",
    testonly = True,
    srcs = ["scripted_nvrtc.c"],
    linkopts = ["-ldl"],
    linkshared = True,
    visibility = ["//tests/promises:__pkg__"],
    deps = ["@deps//:cuda_headers"],
)

python_test(
    name = "mesh_test",
    data = [
        "helpers.py",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libnccl.so.2",
        "//tests/promises:mesh",
    ],
)

[
    python_test(
        name = name,
        data = [
            "helpers.py",
            ":libscripted_nvrtc.so",
            "//tests/programs:collectives",
        ],
    )
    for name in [
        "build_test",
        "kernels_test",
        "key_test",
        "select_test",
    ]
]

python_test(
    name = "collectives_test",
    data = [
        "helpers.py",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libnccl.so.2",
        "//tests/gpu:ranks.py",
        "//tests/programs:bundles",
    ],
)

[
    python_test(
        name = name,
        data = [
            "helpers.py",
            "//tests/programs:foreign",
        ],
    )
    for name in [
        "foreign_test",
        "outside_files_test",
        "stand_ins_test",
    ]
]

python_test(
    name = "matmul_test",
    data = [
        "helpers.py",
        "//tests/fake:libcublasLt.so.13",
        "//tests/fake:libcuda.so.1",
    ],
)

c_test(
    name = "npy_test",
    deps = ["//tools/command/run"],
)

c_test(
    name = "rank_search_test",
    deps = ["//tools/command:rank_search"],
)

python_test(name = "safety_test")

python_test(
    name = "env_test",
    data = [
        "//aot/record:libmegaaot_aot.so",
        "//python",
    ],
)

python_test(
    name = "completion_test",
    data = ["terminal.py"],
)

python_test(
    name = "terminal_test",
    data = [
        "helpers.py",
        "terminal.py",
        "//tests/promises:recording",
    ],
)

python_test(
    name = "picture_test",
    data = [
        "helpers.py",
        "//tests/programs:gpt2_small",
        "//tests/promises:recording",
    ],
)

python_test(
    name = "trace_test",
    data = ["//tests/fake:libcuda.so.1"],
)

python_test(
    name = "doctor_test",
    data = [
        "helpers.py",
        ":libscripted_nvrtc.so",
        "//tests/fake:libcublasLt.so.13",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libcupti.so.13",
        "//tests/fake:libnccl.so.2",
    ],
)
