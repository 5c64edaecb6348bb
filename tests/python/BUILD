load("@deps//:prefix.bzl", "PREFIX")
load("//tests:rules.bzl", "NEWEST_ENV", "NEWEST_PYTHON_ENV", "NEWEST_TORCH_ENV", "OLDEST_ENV", "python_test")

exports_files(["newest_torch.txt"])

WITHOUT_SANITIZER = select({
    ":asan": [":can_open_sanitized"],
    "//conditions:default": [],
})

python_test(
    name = "adapter_test",
    data = ["//python"],
)

filegroup(
    name = "compat_cases",
    srcs = glob(["*compat_cases.py"]),
    visibility = ["//tests:__subpackages__"],
)

python_test(
    name = "compat_test",
    data = [
        ":compat_cases",
        "//python",
    ],
)

python_test(
    name = "readings_test",
    size = "large",
    data = [":simulated_gpu"],
    env = {"MEGAAOT_LIBRARY": "aot/record/libmegaaot_aot.so"},
)

python_test(
    name = "training_test",
    data = ["//python"],
)

python_test(
    name = "update_check_test",
    data = ["//python"],
)

# These need no simulated GPU.
[
    python_test(
        name = prefix + name,
        data = [
            ":compat_cases",
            "//python",
        ],
        env = env,
        file = name + ".py",
        target_compatible_with = WITHOUT_SANITIZER,
    )
    for prefix, env in [
        ("oldest_", OLDEST_ENV),
        ("newest_", NEWEST_TORCH_ENV),
        ("newest_python_", NEWEST_PYTHON_ENV),
    ]
    for name in [
        "adapter_test",
        "compat_test",
        "training_test",
        "update_check_test",
    ]
]

# The tracer reads bytecode and frames, which differ in every release of Python.
[
    python_test(
        name = prefix + "readings_test",
        size = "large",
        data = [":simulated_gpu"],
        env = env | {"MEGAAOT_LIBRARY": "aot/record/libmegaaot_aot.so"},
        file = "readings_test.py",
    )
    for prefix, env in [
        ("oldest_", OLDEST_ENV),
        ("newest_", NEWEST_TORCH_ENV),
        ("newest_python_", NEWEST_PYTHON_ENV),
    ]
]

python_test(
    name = "no_driver_test",
    data = [
        "//aot/record:libmegaaot_aot.so",
        "//python",
    ],
    env = NEWEST_TORCH_ENV,
    target_compatible_with = WITHOUT_SANITIZER,
)

cc_binary(
    name = "simulated_allocator.so",
    srcs = ["simulated_gpu/allocator.cc"],
    linkshared = True,
    deps = ["@deps//:c10"],
)

# The same for the other releases of PyTorch. Each is built again when its pin changes.
[
    genrule(
        name = name + "_allocator",
        srcs = [
            "simulated_gpu/allocator.cc",
            pin,
        ],
        outs = [name + "_allocator.so"],
        cmd = "torch={0}; {1}/bin/g++ -std=c++20 -O1 -shared -fPIC -o $@ $(location simulated_gpu/allocator.cc) -I$$torch/include -L$$torch/lib -lc10".format(folder, PREFIX),
        tags = ["manual"],
    )
    for name, pin, folder in [
        (
            "oldest",
            "oldest.yml",
            PREFIX + ".oldest",
        ),
        (
            "newest",
            "newest_torch.txt",
            PREFIX + ".torch/lib/python3.12/site-packages/torch",
        ),
    ]
]

# Recording and training on those. CI has time for the first file; name the others to run them.
[
    python_test(
        name = "%s_%s" % (release, name),
        size = "large",
        timeout = "eternal",
        data = [
            "small_trainer.py",
            allocator,
            ":block_cases",
            ":simulated_gpu",
            ":step_cases",
            "//examples/pytorch:scripts",
        ],
        env = env | {"SIMULATED_GPU_ALLOCATOR": allocator},
        file = name + ".py",
        tags = [] if name == "releases_test" else ["manual"],
    )
    for release, env, allocator in [
        ("oldest", OLDEST_ENV, "oldest_allocator.so"),
        ("newest", NEWEST_TORCH_ENV, "newest_allocator.so"),
        ("newest_python", NEWEST_PYTHON_ENV, "simulated_allocator.so"),
    ]
    for name in [
        "releases_test",
        "blocks_test",
        "draws_test",
        "loops_test",
        "paths_test",
        "steps_test",
        "trees_test",
        "updates_test",
    ]
]

config_setting(
    name = "asan",
    define_values = {"sanitizer": "address"},
    visibility = ["//tests:__subpackages__"],
)

constraint_setting(name = "python_runtime")

# No platform has this. Bazel's own constraint for that can't be loaded without a download.
constraint_value(
    name = "can_open_sanitized",
    constraint_setting = ":python_runtime",
)

# Python can't open a library that needs a sanitizer's, so Bazel skips the tests that use this.
filegroup(
    name = "simulated_gpu",
    testonly = True,
    srcs = glob(["simulated_gpu/**/*.py"]) + [
        "conftest.py",
        ":simulated_allocator.so",
        "//aot/record:libmegaaot_aot.so",
        "//python",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libcupti.so.13",
        "//tests/fake:libnccl.so.2",
    ],
    target_compatible_with = WITHOUT_SANITIZER,
    visibility = ["//tests:__subpackages__"],
)

filegroup(
    name = "step_cases",
    srcs = [
        "argument_cases.py",
        "compile_cases.py",
        "draw_cases.py",
        "effect_cases.py",
        "loop_cases.py",
        "path_cases.py",
        "step_cases.py",
        "tree_cases.py",
        "update_cases.py",
        "whole_step_cases.py",
        "wrapper_cases.py",
    ],
    visibility = ["//tests:__subpackages__"],
)

python_test(
    name = "steps_test",
    size = "large",
    data = [
        "small_trainer.py",
        ":simulated_gpu",
        ":step_cases",
    ],
)

python_test(
    name = "draws_test",
    size = "large",
    data = [
        ":simulated_gpu",
        ":step_cases",
    ],
)

python_test(
    name = "paths_test",
    size = "large",
    data = [
        ":simulated_gpu",
        ":step_cases",
    ],
)

python_test(
    name = "trees_test",
    size = "large",
    timeout = "eternal",
    data = [
        ":simulated_gpu",
        ":step_cases",
    ],
)

python_test(
    name = "updates_test",
    size = "large",
    data = [
        ":simulated_gpu",
        ":step_cases",
    ],
)

python_test(
    name = "loops_test",
    size = "large",
    data = [
        ":simulated_gpu",
        ":step_cases",
    ],
)

python_test(
    name = "scripts_test",
    size = "large",
    data = [
        ":simulated_gpu",
        ":step_cases",
    ],
)

filegroup(
    name = "framework_cases",
    srcs = [
        "framework_cases.py",
        "lightning_cases.py",
        "lightning_job.py",
        "trainer_cases.py",
        "trainer_job.py",
    ],
    visibility = ["//tests:__subpackages__"],
)

[
    python_test(
        name = name,
        size = "large",
        timeout = "eternal",
        data = [
            ":framework_cases",
            ":simulated_gpu",
            "//examples/pytorch:scripts",
        ],
        env = env,
        file = file,
    )
    for name, file, env in [
        ("trainer_test", None, {}),
        ("lightning_test", None, {}),
        ("frameworks_test", None, {}),
        ("newest_trainer_test", "trainer_test.py", NEWEST_ENV),
        ("newest_lightning_test", "lightning_test.py", NEWEST_ENV),
    ]
]

filegroup(
    name = "sharded_cases",
    srcs = [
        "framework_cases.py",
        "peer_scenarios.py",
        "sharded_cases.py",
        "sharded_job.py",
    ],
    visibility = ["//tests:__subpackages__"],
)

python_test(
    name = "sharded_test",
    size = "large",
    timeout = "eternal",
    data = [
        "frameworks_test.py",
        ":sharded_cases",
        ":simulated_gpu",
        "//examples/pytorch:scripts",
    ],
)

filegroup(
    name = "key_cases",
    srcs = glob(["changes/*.py"]) + ["key_cases.py"],
    visibility = ["//tests:__subpackages__"],
)

python_test(
    name = "keys_test",
    size = "large",
    timeout = "eternal",
    data = [
        ":key_cases",
        ":simulated_gpu",
    ],
)

filegroup(
    name = "block_cases",
    srcs = [
        "block_cases.py",
        "block_ranks.py",
    ],
    visibility = ["//tests:__subpackages__"],
)

python_test(
    name = "blocks_test",
    size = "large",
    data = [
        ":block_cases",
        ":simulated_gpu",
        "//examples/pytorch:scripts",
    ],
)

filegroup(
    name = "padding_cases",
    srcs = ["padding_cases.py"],
    visibility = ["//tests:__subpackages__"],
)

python_test(
    name = "padding_test",
    size = "large",
    data = [
        ":padding_cases",
        ":simulated_gpu",
        "//examples/pytorch:scripts",
    ],
)

filegroup(
    name = "copy_cases",
    srcs = ["copy_cases.py"],
    visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "copy_source",
    textual_hdrs = ["//python:native/copy.cu"],
)

# Python can't open a library that needs a sanitizer's.
cc_binary(
    name = "copy_driver.so",
    srcs = ["copy_driver.cc"],
    copts = ["-fno-sanitize=all"],
    linkopts = ["-nostdlib"],
    linkshared = True,
    deps = [
        ":copy_source",
        "@deps//:cuda_headers",
    ],
)

python_test(
    name = "copies_test",
    data = [
        ":copy_cases",
        ":copy_driver.so",
        "//python",
    ],
)
