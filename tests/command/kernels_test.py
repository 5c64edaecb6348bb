"""What a kernel may be written with, and how launches are checked against its machine code."""

import pytest
from helpers import KERNEL, edit, small, write


def build_and_inspect(megaaot, manifest, *options):
    megaaot("build", manifest, "--lock", "built.lock", *options)
    return megaaot.json("inspect", "built.lock")["bundles"]


def test_every_target_gets_its_own_machine_code(megaaot, tmp_path):
    targets = [f"sm_{n}" for n in (80, 86, 87, 88, 89)]
    targets += [f"sm_{n}{a}" for n in (90, 100, 103, 110, 120, 121) for a in ("", "a")]
    bundles = build_and_inspect(megaaot, small(tmp_path), "--arch", ",".join(targets))
    assert [bundle["arch"] for bundle in bundles] == targets
    assert len({bundle["modules"][0]["digest"] for bundle in bundles}) == len(targets)


def test_an_a_variant_has_its_own_instructions(megaaot, tmp_path):
    source = '__global__ void k(float *) { asm volatile("wgmma.fence.sync.aligned;"); }'
    megaaot("build", small(tmp_path, source), "--arch", "sm_90a")
    assert "wgmma" in megaaot("build", "small.yaml", "--arch", "sm_90", code=1).stderr


@pytest.mark.parametrize(
    ("source", "entry", "symbol"),
    [
        (KERNEL, "k", "_Z1kPf"),
        ('extern "C" ' + KERNEL, "k", "k"),
        ("static " + KERNEL, "k", "1kPf"),
        (f"namespace a::b {{ {KERNEL} }}", "a::b::k", "_ZN1a1b1kEPf"),
        (f"namespace {{ {KERNEL} }}", "k", "_GLOBAL__N_"),
        (KERNEL + "__global__ void k(void *) {}", "_Z1kPv", "_Z1kPv"),
        (
            "template <class T, int N, bool B> __global__ void k(float *) {}",
            "k<{type}, {n * 2}, {fast}>",
            "_Z1kIjLi8ELb1EEvPf",
        ),
    ],
)
def test_entries(megaaot, tmp_path, source, entry, symbol):
    values = "config: {type: unsigned int, n: 4, fast: true}"
    (bundle,) = build_and_inspect(megaaot, small(tmp_path, source, entry=entry, rest=values))
    assert symbol in bundle["kernels"][0]["symbol"]


@pytest.mark.parametrize(
    ("source", "entry", "message"),
    [
        (KERNEL, "kk", "has no kernel 'kk'; did you mean 'k'?"),
        ("__device__ void f() { int error; }\n" + KERNEL, "kk", "did you mean 'k'?"),
        ("template <int> " + KERNEL, "kk <1>", "has no kernel 'kk <1>'; did you mean 'k'?"),
        ("template <int> " + KERNEL, "k", "all its template arguments"),
        ("template <int> " + KERNEL, "k<1, 2>", "all its template arguments"),
        (f"namespace a {{ {KERNEL} }}", "k", "Give its namespace"),
        (f"namespace a {{ {KERNEL} }}", "b::k", "Give its namespace"),
        (KERNEL + "__global__ void k(int *) {}", "k", "overloaded kernel its mangled name"),
        ("__device__ void k(float *) {}", "k", "non-__global__ function"),
        (KERNEL, "_Z1kPi", "has no kernel '_Z1kPi'; did you mean '_Z1kPf'?"),
    ],
)
def test_a_wrong_entry_is_the_manifests_mistake(megaaot, tmp_path, source, entry, message):
    error = megaaot("build", small(tmp_path, source, entry=entry), code=2).stderr
    assert "small.yaml:5:12: " in error
    assert message in error
    assert "__megaaot" not in error


@pytest.mark.parametrize(
    ("source", "parts", "message"),
    [
        ("__global__ void k(float *x) {", {}, 'expected a "}"'),
        ("#include <vector>\n" + KERNEL, {}, "NVRTC has no host headers"),
        (KERNEL, {"kernel": "defines: {T: 1}"}, "give it a longer one"),
        ("#include H\n" + KERNEL, {"kernel": "options: -DH=<k.cu>"}, "cannot tell which file H"),
        (
            'template <int N> __global__ void k(float *) { static_assert(N, "no zero"); }',
            {"entry": "k<0>"},
            "no zero",
        ),
    ],
)
def test_a_compile_error_speaks_of_the_users_code(megaaot, tmp_path, source, parts, message):
    error = megaaot("build", small(tmp_path, source, **parts), code=1).stderr
    assert message in error
    assert "__megaaot" not in error


def test_a_missing_source_is_the_manifests_mistake(megaaot, tmp_path):
    edit(small(tmp_path), "k.cu", "absent.cu")
    error = megaaot("build", "small.yaml", code=2).stderr
    assert "small.yaml:4:13: cannot open absent.cu" in error


def test_user_headers_of_one_name_stay_apart(megaaot, tmp_path):
    for folder, number in [("lib/a", 1), ("lib/b", 2)]:
        write(tmp_path / folder / "util.h", f"#pragma once\nconstexpr int n{number} = {number};")
        write(tmp_path / folder / "api.h", '#include "util.h"\n#include "../a/util.h"')
    source = f"""
        #include <api.h>
        #include "lib/b/api.h"
        #if !__has_include("lib/a/util.h") || __has_include(<absent.h>)
        #error
        #endif
        static_assert(n1 == 1 && n2 == 2);
        {KERNEL}"""
    assert megaaot.json("build", small(tmp_path, source, kernel="include: lib/a"))["compiled"] == 1


def test_toolkit_headers(megaaot, tmp_path):
    source = """
        #include <cooperative_groups.h>
        #include <cub/block/block_reduce.cuh>
        #include <cuda/std/cstdint>
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        __global__ void k(const __half *x, __nv_bfloat16 *y, cuda::std::int64_t n) {
            using Reduce = cub::BlockReduce<float, 128>;
            __shared__ Reduce::TempStorage storage;
            const auto i = cooperative_groups::this_thread_block().thread_rank();
            *y = Reduce(storage).Sum(i < n ? __half2float(x[i]) : 0.0f);
        }"""
    manifest = small(tmp_path, source, arguments="in x as f16, out y as bf16, i64 4", block=128)
    (bundle,) = build_and_inspect(megaaot, manifest)
    assert bundle["kernels"][0]["static_shared"] > 0


def test_options_and_defines_are_each_kernels_own(megaaot, regression):
    (before, _) = build_and_inspect(megaaot, regression)
    edit(regression, "  forward:\n", "  forward:\n    options: [--maxrregcount=24, -DMINE]\n")
    edit(regression.with_name("sgd.cu"), "extern", "#ifdef MINE\n#error\n#endif\nextern")
    (after, _) = build_and_inspect(megaaot, regression)
    assert (len(before["modules"]), len(after["modules"])) == (2, 3)
    assert after["kernels"][0]["name"] == "forward"
    assert after["kernels"][0]["registers"] <= 24 < before["kernels"][0]["registers"]


def test_defines_keep_their_values(megaaot, tmp_path):
    source = (
        "static_assert(SIZE == 12 && RATE == 0.1 && !FAST && sizeof(REAL) == 8 && 1-LESS == 5);"
    )
    defines = "defines: {SIZE: n * 3, RATE: rate, FAST: fast, REAL: type, LESS: -n}"
    values = "config: {n: 4, rate: 0.1, fast: off, type: long long}"
    assert (
        megaaot("build", small(tmp_path, source + KERNEL, kernel=defines, rest=values)).stderr == ""
    )


def test_options_are_nvrtcs_to_judge(megaaot, tmp_path):
    megaaot("build", small(tmp_path, kernel="options: --std=c++03"))
    error = megaaot("build", small(tmp_path, kernel="options: --fastest"), code=2).stderr
    assert "unrecognized option --fastest" in error


PARAMETERS = """
    enum class Mode : unsigned char { a };
    enum Plain { b };
    struct Pair { short a, b; };
    typedef const volatile float *__restrict__ const Pointer;
    __global__ void k(Pointer, void *, const int, Mode, Plain, bool, const double, float,
                      const __grid_constant__ Pair, const __grid_constant__ float, size_t,
                      float (&)[4]) {}
"""
ARGUMENTS = "in x, out y, i32 -1, u8 0, u32 0, bool true, f64 1, f32 0.5, u32 0, f32 1, u64 1, in x"


def test_arguments_are_checked_against_the_parameters(megaaot, tmp_path):
    def build(index, *replacement, code=2):
        arguments = ARGUMENTS.split(", ")
        arguments[index : index + 1] = replacement
        manifest = small(
            tmp_path, PARAMETERS, arguments=", ".join(arguments), rest="config: {text: '1'}"
        )
        return megaaot("build", manifest, code=code).stderr

    assert build(0, "in x", code=0) == ""
    assert "small.yaml:13:15: 'k' takes 12 arguments, and this gives 11" in build(0)
    assert "'k' takes 12 arguments, and this gives 13" in build(0, "in x", "in x")
    assert "small.yaml:13:17: argument 1 of 'k' is 8 bytes, and this i32 is 4" in build(0, "i32 0")
    for index, argument, message in [
        (0, "u64 0", "argument 1 of 'k' is a pointer, and this is an integer"),
        (1, "f64 0", "argument 2 of 'k' is a pointer, and this is a float"),
        (2, "f32 1", "argument 3 of 'k' is an integer, and this is a float"),
        (2, "in x", "argument 3 of 'k' is 4 bytes, and this tensor's pointer is 8"),
        (2, "i32 2147483648", "this i32 is 2147483648; it must be from -2147483648 to 2147483647"),
        (2, "i32 1.5", "this i32 must be an integer, and this is a float"),
        (3, "i32 0", "argument 4 of 'k' is 1 byte, and this i32 is 4"),
        (3, "u8 -1", "it must be from 0 to 255"),
        (4, "f32 0", "argument 5 of 'k' is an integer"),
        (5, "bool 2", "it must be from 0 to 1"),
        (6, "i64 1", "argument 7 of 'k' is a float"),
        (7, "f32 1e39", "out of an f32's range"),
        (7, "f32 1 / 2", "would drop its remainder"),
        (7, "f32 text", "drop the quotes"),
        (8, "u64 0", "argument 9 of 'k' is 4 bytes"),
        (9, "i32 1", "argument 10 of 'k' is a float"),
        (10, "in x", "argument 11 of 'k' is an integer, and this is a pointer"),
        (11, "u64 0", "argument 12 of 'k' is a pointer"),
    ]:
        assert message in build(index, argument)


BOUNDED = "__global__ void __launch_bounds__(128) k(float *x) { *x = 1; }"
CLUSTERED = "__global__ void __cluster_dims__(2) k(float *x) { *x = 1; }"
STATIC = """__global__ void k(float *x) {
    __shared__ volatile float s[1024]; s[threadIdx.x] = 1; *x = s[0]; }"""
HUNGRY = """__global__ void k(volatile float *x) {
    float v[100];
    _Pragma("unroll") for (int i = 0; i < 100; i++) v[i] = x[i];
    _Pragma("unroll") for (int i = 0; i < 100; i++) x[i] = v[99 - i]; }"""


@pytest.mark.parametrize(
    ("source", "arch", "part", "most", "more", "message"),
    [
        (KERNEL, 90, "block", "32, 32", "32, 33", "15:14: the block has 1056 threads"),
        (KERNEL, 90, "block", "1, 1, 64", "1, 1, 65", "15:14: the block's z size"),
        (KERNEL, 90, "grid", "1, 65535", "1, 65536", "14:13: the grid's y size"),
        (KERNEL, 90, "grid", 1, "1 / 2", "14:13: a grid's size is 0"),
        (BOUNDED, 90, "block", 128, 129, "__launch_bounds__ allow 128"),
        (CLUSTERED, 90, "grid", 2, 3, "need a multiple of 2"),
        (HUNGRY, 90, "block", 256, 1024, "registers each don't fit in a block"),
        (KERNEL, 80, "shared", 166912, 166913, "the 166912 that a block has on sm_80"),
        (KERNEL, 120, "shared", 101376, 101377, "16:15: 101377 bytes of dynamic and 0 of static"),
        (STATIC, 86, "shared", 97280, 97281, "and 4096 of static"),
        (STATIC, 90, "shared", 228352, 228353, "and 4096 of static"),
        (STATIC, 100, "shared", 228352, 228353, "and 4096 of static"),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_a_launch_may_reach_a_limit_but_not_pass_it(
    megaaot, tmp_path, source, arch, part, most, more, message
):
    megaaot("build", small(tmp_path, source, **{part: most}), "--arch", arch)
    error = megaaot("build", small(tmp_path, source, **{part: more}), "--arch", arch, code=2).stderr
    assert message in error
    assert f"(building small for sm_{arch})" in error


def test_tensors_are_checked_with_their_values(megaaot, regression):
    assert "a tensor's size is 0" in megaaot("build", regression, "--set", "batch=0", code=2).stderr
    error = megaaot("build", regression, "--set", f"batch={2**43}", code=2).stderr
    assert "larger than 16 TiB" in error
    edit(regression, "out dw", "inout dw")
    assert "'dw' is read before this graph writes it" in megaaot("build", regression, code=2).stderr


@pytest.mark.parametrize(
    ("source", "edges"),
    [(KERNEL, []), ("__device__ int n; __global__ void k(float *x) { *x = n++; }", [(0, 1)])],
)
def test_independent_steps_overlap_unless_their_module_has_variables(
    megaaot, tmp_path, source, edges
):
    second = "    - {launch: k(out y), grid: 1, block: 1}"
    (bundle,) = build_and_inspect(megaaot, small(tmp_path, source, rest=second))
    assert [(edge["from"], edge["to"]) for edge in bundle["graphs"][0]["edges"]] == edges
