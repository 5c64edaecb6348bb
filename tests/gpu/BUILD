load("@deps//:prefix.bzl", "PREFIX")
load("//tests:rules.bzl", "c_test", "python_test")

exports_files([
    "dead_peer.py",
    "mesh.py",
    "ranks.py",
    "unwary_trainer.py",
])

PROGRAMS = [
    "conftest.py",
    "//examples/regression:train",
    "//tests/programs:bundles",
]

RECORDING = [
    "//aot/record:include/megaaot_aot.h",
    "//aot/record:libmegaaot_aot.so",
    "//examples/pytorch:scripts",
    "//examples/pytorch:train",
    "//examples/recording:train.cu",
    "//loader:include/megaaot.h",
    "//python",
]

STEPS = [
    "//tests/python:key_cases",
    "//tests/python:step_cases",
]

python_test(
    name = "keys_test",
    size = "large",
    data = RECORDING + STEPS + ["conftest.py"],
)

python_test(
    name = "llama_test",
    size = "large",
    data = RECORDING + [
        "conftest.py",
        "llama_trainer.py",
    ],
)

python_test(
    name = "adapter_test",
    data = RECORDING + STEPS + ["conftest.py"],
)

python_test(
    name = "draws_test",
    data = RECORDING + STEPS + ["conftest.py"],
)

python_test(
    name = "updates_test",
    data = RECORDING + STEPS + ["conftest.py"],
)

python_test(
    name = "paths_test",
    data = RECORDING + STEPS + ["conftest.py"],
)

python_test(
    name = "trees_test",
    data = RECORDING + STEPS + ["conftest.py"],
)

python_test(
    name = "scripts_test",
    data = RECORDING + STEPS + ["conftest.py"],
)

[
    python_test(
        name = name,
        size = "large",
        data = RECORDING + [
            "conftest.py",
            "ranks.py",
            "//tests/python:framework_cases",
        ],
    )
    for name in [
        "trainer_test",
        "lightning_test",
        "frameworks_test",
    ]
]

python_test(
    name = "sharded_test",
    size = "large",
    data = RECORDING + [
        "conftest.py",
        "frameworks_test.py",
        "ranks.py",
        "//tests/python:sharded_cases",
    ],
)

python_test(
    name = "compat_test",
    data = RECORDING + [
        "conftest.py",
        "//tests/python:compat_cases",
    ],
)

BLOCKS = [
    "//tests/python:block_cases",
    "//tests/python:copy_cases",
]

python_test(
    name = "copies_test",
    data = RECORDING + BLOCKS + [
        "conftest.py",
        "cuda_driver.py",
    ],
)

python_test(
    name = "blocks_test",
    size = "large",
    data = RECORDING + BLOCKS + [
        "conftest.py",
        "ranks.py",
    ],
)

python_test(
    name = "padding_test",
    data = RECORDING + [
        "conftest.py",
        "//tests/python:padding_cases",
    ],
)

python_test(
    name = "bench_test",
    data = PROGRAMS + RECORDING,
)

python_test(
    name = "doctor_test",
    data = RECORDING + ["conftest.py"],
)

GOLDEN = ["//tests/promises:golden_files"]

python_test(
    name = "golden_test",
    data = GOLDEN + [
        "conftest.py",
        "mesh.py",
        "ranks.py",
    ],
)

python_test(
    name = "library_test",
    data = [
        "conftest.py",
        "cuda_driver.py",
        "//tests/kernels:cases",
    ],
)

python_test(
    name = "foreign_test",
    data = [
        "conftest.py",
        "//tests/programs:foreign",
    ],
)

python_test(
    name = "matmul_test",
    data = [
        "conftest.py",
        "matmul_start.py",
    ],
)

GPT2 = [
    "sanitizer.py",
    "//examples/gpt2:train",
    "//tests/programs:gpt2_small",
]

python_test(
    name = "gpt2_test",
    data = GPT2 + [
        "conftest.py",
        "ranks.py",
        "//examples/pytorch:scripts",
    ],
)

python_test(
    name = "llama_manifest_test",
    data = [
        "conftest.py",
        "sanitizer.py",
        "//tests/llama:cases",
    ],
)

python_test(
    name = "launches_test",
    data = [
        "conftest.py",
        "//tests/programs:launch_bundles",
    ],
)

python_test(
    name = "modes_test",
    data = PROGRAMS + GPT2 + RECORDING + [
        "gpt2_test.py",
        "launches_test.py",
        "manifest_ranks_test.py",
        "ranks.py",
        "recording_test.py",
        "regression_test.py",
        "trainers.py",
        "//tests/programs:launch_bundles",
    ],
)

python_test(
    name = "manifest_ranks_test",
    data = PROGRAMS + ["ranks.py"],
)

python_test(
    name = "recording_test",
    size = "large",
    data = RECORDING + [
        "conftest.py",
        "trainers.py",
        ":stops_cases",
    ],
)

# One source through three compilers: whole, and pruned to each kernel. The files of pins are
# inputs, so that it runs again when one is raised.
genrule(
    name = "newest_modules",
    testonly = True,
    srcs = [
        "compile_module.py",
        "newest_module.cu",
        "newest_toolkit.txt",
        "//tests/python:newest_torch.txt",
    ],
    outs = [
        "newest/%s.%s.cubin" % (compiler, kept)
        for compiler in ("toolkit", "pytorch", "triton")
        for kept in ("whole", "weighed", "reversed", "sines")
    ],
    cmd = """
        out=$(RULEDIR)/newest
        compile() {{
            {prefix}/bin/python -B $(location compile_module.py) $$2/nvidia/cu13/lib/libnvrtc.so.13 \\
                $(location newest_module.cu) $$out/$$1.whole.cubin "$${{@:3}}"
            for kept in weighed reversed sines; do
                $(location //tests/record:prune_file) $$out/$$1.whole.cubin $$kept $$out/$$1.$$kept.cubin
            done
        }}
        torch=$$(echo {prefix}.torch/lib/python*/site-packages)
        compile toolkit {prefix}.toolkit/lib/python*/site-packages
        compile pytorch $$torch
        compile triton $$torch $$torch/triton/backends/nvidia/bin/ptxas-blackwell
    """.format(prefix = PREFIX),
    tools = ["//tests/record:prune_file"],
)

python_test(
    name = "newest_compilers_test",
    data = [
        "conftest.py",
        "cuda_driver.py",
        ":newest_modules",
    ],
)

python_test(
    name = "pruning_test",
    size = "large",
    data = RECORDING + [
        "conftest.py",
        "trainers.py",
    ],
)

python_test(
    name = "loops_test",
    data = RECORDING + STEPS + ["conftest.py"],
)

python_test(
    name = "parallel_test",
    size = "large",
    data = RECORDING + [
        "conftest.py",
        "parallel_trainers.py",
        "ranks.py",
    ],
)

python_test(
    name = "jobs_test",
    size = "large",
    data = RECORDING + [
        "conftest.py",
        "full_gpu.py",
    ],
)

c_test(
    name = "kernels_test",
    srcs = [
        "kernels_test.cc",
        "sharing_test.cc",
    ],
    deps = [
        "//tests/loader:any_driver",
        "//tests/loader:fixture",
    ],
)

# ranks_test.py runs its cases, where there is a GPU.
c_test(
    name = "ranks_cases",
    srcs = [
        "//tests/ranks:any_groups_test.cc",
        "//tests/ranks:any_nccl_test.cc",
    ],
    tags = ["manual"],
    deps = ["//tests/ranks:fixture"],
)

# recording_test.py runs its cases, where there is a GPU.
c_test(
    name = "stops_cases",
    srcs = ["//tests/record:any_stops_test.cc"],
    tags = ["manual"],
    deps = ["//tests/record:stops_fixture"],
)

RANKS = [
    ":ranks_cases",
    "//examples/regression:train_parallel",
    "//tests/ranks:any_groups_test.cc",
    "//tests/ranks:any_nccl_test.cc",
    "//tests/ranks:unwary_trainer",
]

python_test(
    name = "dead_peer_test",
    data = PROGRAMS + RANKS + RECORDING + [
        "dead_peer.py",
        "ranks.py",
        "unwary_trainer.py",
    ],
)

python_test(
    name = "ranks_test",
    data = PROGRAMS + RANKS + ["ranks.py"],
)

python_test(
    name = "regression_test",
    data = PROGRAMS,
)

# Its tree of files is what `./dev gpu-pack` copies. Only a test can hold another.
sh_test(
    name = "pack",
    srcs = ["run.sh"],
    data = glob(["*.py"]) + PROGRAMS[1:] + BLOCKS + GOLDEN + GPT2[1:] + RANKS + RECORDING + STEPS + [
        ":kernels_test",
        ":newest_modules",
        ":stops_cases",
        "//examples/regression:manifest",
        "//tests:conftest.py",
        "//tests/kernels:cases",
        "//tests/llama:cases",
        "//tests/programs:foreign",
        "//tests/programs:gpt2_124m",
        "//tests/programs:launch_bundles",
        "//tests/python:compat_cases",
        "//tests/python:framework_cases",
        "//tests/python:padding_cases",
        "//tests/python:sharded_cases",
        "//tools/benchmarks/gpu",
        "//tools/command:megaaot",
    ],
    tags = ["manual"],
)
