load("@deps//:prefix.bzl", "PREFIX")
load("//tests:rules.bzl", "c_test", "python_test")

package(default_testonly = True)

cc_binary(
    name = "record",
    srcs = ["record.cc"],
    deps = [
        "//aot/record",
        "//tests/fake:driver",
    ],
)

filegroup(
    name = "recording",
    srcs = [
        "recording.py",
        ":record",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libcupti.so.13",
    ],
    visibility = ["//tests:__subpackages__"],
)

filegroup(
    name = "golden_files",
    srcs = glob(["golden/**"]),
    visibility = ["//tests/gpu:__pkg__"],
)

filegroup(
    name = "mesh",
    srcs = [
        "golden/mesh/mesh.yaml",
        "//tests/gpu:mesh.py",
        "//tests/gpu:ranks.py",
    ],
    visibility = ["//tests:__subpackages__"],
)

filegroup(
    name = "bundle_with_stops",
    srcs = glob(["golden/stops/shared/**"]),
    visibility = ["//tests/fuzz:__pkg__"],
)

python_test(
    name = "binding_test",
    data = [
        "promises.txt",
        "//aot/record:include/megaaot_aot.h",
        "//aot/record:libmegaaot_aot.so",
        "//loader:include/megaaot.h",
        "//python",
        "//python:declare.py",
        "//tests/fake:libcuda.so.1",
    ],
)

python_test(
    name = "golden_test",
    data = [
        ":golden_files",
        ":mesh",
        "//tests/fake:libcuda.so.1",
        "//tests/fake:libnccl.so.2",
    ],
)

c_test(
    name = "load_test",
    data = [":golden_files"],
    deps = [
        "//aot/record",
        "//tests/fake:cublaslt",
        "//tests/loader:fake_fixture",
    ],
)

cc_binary(
    name = "manifest_keys",
    srcs = ["manifest_keys.c"],
    linkopts = ["-Wl,--wrap=item_expect_members"],
    deps = ["//aot/manifest"],
)

filegroup(
    name = "surface",
    srcs = [
        "every_mapping.yaml",
        "every_timing.yaml",
        "golden/layers.cu",
        "golden/layers.yaml",
        "golden/mesh/mesh.yaml",
        "promises.txt",
        "samples.py",
        "surface.py",
        ":manifest_keys",
        ":recording",
        "//aot/record:include/megaaot_aot.h",
        "//aot/record:libmegaaot_aot.so",
        "//loader:include/megaaot.h",
        "//loader:libmegaaot.a",
        "//loader:libmegaaot.so",
        "//python",
        "//python:declare.py",
        "//tests/command:helpers.py",
        "//tests/command:libscripted_nvrtc.so",
        "//tests/command:terminal.py",
        "//tests/fake:libcublasLt.so.13",
        "//tests/fake:libnccl.so.2",
        "//tests/gpu:ranks.py",
        "//tests/programs:bundles",
        "//tests/programs:launch_bundles",
    ],
)

python_test(
    name = "surface_test",
    data = [":surface"],
)

sh_binary(
    name = "update",
    srcs = ["update.sh"],
    data = [
        ":surface",
        "//tests:conftest.py",
        "//tools/command:megaaot",
    ],
    env = {"MEGAAOT_TOOLKIT": PREFIX},
)
