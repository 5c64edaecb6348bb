"""A launch's types, directions and structs are checked against its kernel."""

import os
import subprocess
from pathlib import Path

import pytest
from checks import build, edges, launch

TYPES = ["bool", "i8", "u8", "i16", "i32", "u32", "i64", "u64", "f16", "bf16", "f32", "f64"]
TYPES += ["f8e4m3", "f8e5m2", "c64"]
TENSORS = {name: f"{name}[64]" for name in TYPES} | {"x": "f32[64]", "y": "f32[64]"}


class Source:
    """Some kernels in one file, which is compiled once for all the launches that are tried."""

    def __init__(self, megaaot, text, entries, file="k.cu", options=(), **rest):
        if text:
            (megaaot.directory / file).write_text(text)
        entries = entries if isinstance(entries, dict) else {name: name for name in entries.split()}
        more = {"options": options} if options else {}
        self.kernels = {name: {"source": file, "entry": e} | more for name, e in entries.items()}
        self.megaaot, self.rest = megaaot, rest

    def builds(self, *calls, tensors=TENSORS):
        return build(self.megaaot, self.kernels, tensors, list(map(launch, calls)), **self.rest)

    def refuses(self, call, tensors=TENSORS):
        return build(self.megaaot, self.kernels, tensors, [launch(call)], code=2, **self.rest)


# What a parameter points to, the tensors that fit it, and some that don't.
POINTEES = [
    ("float", "f32 c64", "f16 i32 u8 f64"),
    ("half", "f16", "f32 bf16 i16"),
    ("__nv_bfloat162", "bf16", "f16 f32"),
    ("__nv_fp8_e4m3", "f8e4m3", "f8e5m2 u8"),
    ("int", "i32 u32", "i64 f32"),
    ("size_t", "i64 u64", "i32 f64"),
    ("signed char", "i8 u8", "f32"),
    ("bool", "bool u8", "i32"),
    ("float4", "f32", "f16"),
    ("uint2", "u32 i32", "f32"),
    ("void", " ".join(TYPES), ""),
    ("unsigned char", " ".join(TYPES), ""),
    ("float *", "u64", "f32"),
    ("Row", "f32", "f64"),
    ("Packed<half, 8>", "f16", "bf16"),
    ("Packed<Own, 2>", "f16 bf16", "f32"),
    ("Mode", "i32", "i64"),
    ("Mixed", "u8 f32", ""),
]
DECLARATIONS = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
typedef float Row[4];
template <class T, int N> struct Packed { T at[N]; };
struct Own { unsigned short bits; };
struct Mixed { float weight; int index; };
enum class Mode { on };
__device__ void use(const void *) {}
template <class T, int N> __device__ void use(const Packed<T, N> *x) { use(&x->at[1]); }
template <class T> __global__ void k(T const *__restrict__ x) { use(x); }
"""


def test_a_tensor_must_have_the_type_that_is_pointed_to(megaaot):
    entries = {f"k{i}": f"k<{pointee}>" for i, (pointee, _, _) in enumerate(POINTEES)}
    source = Source(megaaot, DECLARATIONS, entries)
    source.builds(*(f"k{i}(in {t})" for i, row in enumerate(POINTEES) for t in row[1].split()))
    for i, (_, _, wrong) in enumerate(POINTEES):
        for name in wrong.split():
            error = source.refuses(f"k{i}(in {name})")
            assert f"argument 1 of 'k{i}' points to " in error and f"'{name}' is {name};" in error


@pytest.mark.parametrize(
    ("text", "entry", "options"),
    [
        ("__global__ void k(const long *, float *) {}", "k", []),
        ('extern "C" __global__ void k(const long *, float *) {}', "k", []),
        ('extern "C" __global__ void k(const long *, float *) {}', "k", ["--std=c++03"]),
        ("namespace { __global__ void k(const long (&)[2], float *) {} }", "k", []),
        ("__global__ void k(int) {} __global__ void k(const long *, float *) {}", "_Z1kPKlPf", []),
    ],
)
def test_types_are_known_however_the_kernel_is_named(megaaot, text, entry, options):
    source = Source(megaaot, text, {"k": entry}, options=options)
    source.builds("k(in i64, out y)")
    assert "points to i64, and 'i32' is i32" in source.refuses("k(in i32, out y)")
    assert "points to const, so it can't write 'i64'" in source.refuses("k(out i64, out y)")


def test_a_cast_passes_a_tensor_as_another_type(megaaot):
    source = Source(megaaot, "__global__ void k(float *) {} __global__ void v(float4 *) {}", "k v")
    assert "write `u8 as f32`" in source.refuses("k(out u8)")
    plain, cast = (source.builds(call)["revision"] for call in ("k(out x)", "k(out x as f32)"))
    assert plain != cast
    source.builds("k(out u8 as f32)", "k(out u8[4:] as f32)", "v(out x[4:])")
    assert "'x' is cast to f16" in source.refuses("k(out x as f16)")
    assert "did you mean 'bf16'?" in source.refuses("k(out x as bff16)")
    assert "must be aligned to 4 bytes" in source.refuses("k(out u8[1:] as f32)")
    assert "must be aligned to 16 bytes" in source.refuses("v(out x[2:])")


def test_a_hooks_bucket_and_wire_have_types(megaaot):
    text = "__global__ void k(const float *, double *) {} __global__ void make(float *) {}"
    hooks = {"before": launch("k(in bucket, out wire)"), "after": launch("k(in wire, out f64)")}
    group = {"g": {"tensors": "x", "wire": "f64"} | hooks}
    source = Source(megaaot, text, "k make", gradients=group)
    steps = [launch("make(out x)"), {"sync": "g"}]
    error = build(megaaot, source.kernels, TENSORS, steps, code=2, gradients=group)
    assert "points to f32, and 'wire' is f64" in error


DIRECTIONS = """
__global__ void pass(const float *x, float *y) { y[threadIdx.x] = x[threadIdx.x]; }
__global__ void borrowed(float *x, float *y) {
    for (int i = threadIdx.x; x && i < 64; i += 32) y[i + (size_t)x % 16] = x[i];
}
__global__ void bump(float *x) { x[threadIdx.x] += 1; }
__global__ void atomic(float *x) { atomicAdd(x + threadIdx.x, 1); }
__global__ void sly(const float *x) { const_cast<float *>(x)[threadIdx.x] = 1; }
__global__ void loop(float *x) { for (float *end = x + int(*x); x < end; x++) *x = 0; }
__global__ void assembly(float *x) { asm("st.f32 [%0], 0f00000000;" :: "l"(x)); }
__device__ __noinline__ void helper(float *x) { x[threadIdx.x] = 1; }
__global__ void hidden(float *x) { helper(x); }
__global__ void either(float *x, float *y) { (threadIdx.x ? x : y)[0] = 1; }
"""


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_in_and_out_must_agree_with_the_kernel(megaaot, arch):
    names = "pass borrowed bump atomic sly loop assembly hidden either"
    source = Source(megaaot, DIRECTIONS, names, arch=arch)
    assert "argument 1 of 'pass' points to const" in source.refuses("pass(out y, in x)")
    assert "argument 2 of 'pass' is written" in source.refuses("pass(inout y, in x)")
    for name in ("bump", "atomic", "sly", "loop", "assembly"):
        assert "is written, and 'x' is marked `in`" in source.refuses(f"{name}(in x)")
    source.builds("pass(inout x, inout y)", "borrowed(in x, out y)")
    # What may be written, though that can't be seen, is ordered as if it were.
    for call in ("hidden(in x)", "either(in x, out c64)"):
        assert edges(source.builds(call, "pass(in x, out y)")) == [(0, 1)]
    scratch = {"scratch": {"x": "f32[64]"}, "state": {"y": "f32[64]"}}
    assert "read before this graph writes it" in source.refuses("hidden(in x)", scratch)


def test_a_kernel_that_omits_const_still_runs_beside_other_readers(megaaot):
    source = Source(megaaot, "__global__ void k(float *x, float *y) { *y = *x; }", "k")
    assert edges(source.builds("k(in x, out y[0])", "k(in x, out y[1])")) == []
    assert "argument 1 of 'k' is only read" in source.refuses("k(out x, out y)")


def test_a_pointer_plus_its_distance_to_another_is_not_taken_for_written(megaaot):
    text = """template <class T> __global__ void k(T *x, T *y, int n) {
        for (T *at = x + threadIdx.x; at < x + n; at += 32) at[y - x] = *at + 1;
    }"""
    source = Source(megaaot, text, {"bytes": "k<char>", "floats": "k<float>"})
    source.builds("bytes(in x, out y, i32 9)", "floats(in x, out y, i32 9)")


# Whether each of these certainly reads `y` before it writes it.
ADDITIONS = {
    "y[i] += 2 * x[i];": True,
    "y[i] -= x[i];": True,
    "atomicAdd(y, x[i]);": True,
    "atomicAdd((half *)y, half(x[i]));": True,
    "half *h = (half *)y; h[i] = float(h[i]) + x[i];": True,
    "float2 &v = ((float2 *)y)[i]; v = {v.x + *x, v.y + *x};": True,
    "for (int j = 0; j < n; j++) y[i] += x[j];": True,
    "float s = y[i]; for (int j = 0; j < 20; j++) s += x[j]; y[i] = s;": True,
    "atomicMax((int *)y, n);": True,
    "float s = 0; for (int j = 0; j < n; j++) s += x[j]; y[i] = s;": False,
    "float s = y[i]; for (int j = 0; j < n; j++) s = x[j] * x[j]; y[i] = s;": False,
    "y[i] = x[i] + 1;": False,
    "y[i] = x[i] + (n ? y[i] : 0);": False,
    "y[i] = x[i] + n * y[i];": False,
    "if (n) y[i] += x[i]; else y[i] = x[i];": False,
    "if (i == 0) *y = 0; __syncthreads(); atomicAdd(y, x[i]);": False,
    "atomicExch(y, x[i]);": False,
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_out_does_not_hide_that_a_kernel_adds_to_unwritten_scratch(megaaot, arch):
    text = "#include <cuda_fp16.h>\n#define i threadIdx.x\n"
    for index, body in enumerate(ADDITIONS):
        text += f"__global__ void k{index}(const float *x, float *y, int n) {{ {body} }}\n"
    source = Source(megaaot, text, " ".join(f"k{n}" for n in range(len(ADDITIONS))), arch=arch)
    tensors = {"input": {"x": "f32[64]"}, "scratch": {"y": "f32[64]"}}
    for index, (body, adds) in enumerate(ADDITIONS.items()):
        call = f"k{index}(in x, out y, i32 0)"
        if adds:
            assert "read before this graph writes it" in source.refuses(call, tensors), body
        else:
            source.builds(call, tensors=tensors)


def test_a_structs_own_value_is_not_taken_for_what_its_pointer_held(megaaot):
    text = "struct S { float *y, fill; }; __global__ void k(S s) { *s.y = s.fill + 1; }"
    Source(megaaot, text, "k").builds("k({out y, f32 1})", tensors={"scratch": {"y": "f32[1]"}})


STRUCTS = """
#include <cuda_fp16.h>
enum class Mode : char { on };
struct Base { const half *x; };
class Job : Base {
    float *y;
    int sizes[2];
    Mode mode;
    char tag;
    half2 scale;
    alignas(16) float rate;
    union { int i; float f; };
    float *unused;
public:
    __device__ Job() {}
    __device__ void run() const { y[sizes[0]] = rate * float(*x); }
};
extern "C" __global__ void k(const __grid_constant__ Job job, Mode) { job.run(); }
"""
MEMBERS = "in f16, out y, i32 1, i32 2, i8 0, i8 0, u32 0, f32 1, f32 0, in x"


@pytest.mark.parametrize("arch", ["sm_90", "sm_120"])
def test_a_structs_members_are_checked(megaaot, arch):
    source = Source(megaaot, STRUCTS, "k", arch=arch)
    source.builds(
        f"k({{{MEMBERS}}}, i8 0)", f"k({{{MEMBERS.replace('u32 0', 'u16 0, u16 0')}}}, i8 0)"
    )
    for old, new, message in [
        ("in f16", "in x", "member 'x' of argument 1 of 'k' points to f16, and 'x' is f32"),
        ("in f16", "out f16", "member 'x' of argument 1 of 'k' points to const"),
        ("out y", "in y", "member 'y' of argument 1 of 'k' is written"),
        ("out y", "u64 0", "member 'y' of argument 1 of 'k' is a pointer, and this is an integer"),
        ("i32 2", "f32 2", "member 'sizes[1]' of argument 1 of 'k' is an integer"),
        ("i32 1, i32 2", "i64 1", "member 'sizes[0]' of argument 1 of 'k' is 4 bytes"),
        ("i8 0, i8 0", "i8 0", "member 'tag' of argument 1 of 'k' starts at byte 25"),
        ("u32 0", "f32 0", "member 'scale' of argument 1 of 'k' holds floats of 8 or 16 bits"),
        ("f32 1", "i32 1", "member 'rate' of argument 1 of 'k' is a float"),
    ]:
        assert message in source.refuses(f"k({{{MEMBERS.replace(old, new)}}}, i8 0)")


def test_a_union_of_one_type_and_a_pair_of_halves_are_checked(megaaot):
    text = """#include <cuda_fp16.h>
    union Halves { half one[8]; half2 two[4]; };
    union Mixed { half one[8]; uint4 all; };
    __global__ void halves(const Halves *x, float *y) { *y = x->one[1]; }
    __global__ void mixed(const Mixed *x, float *y) { *y = x->all.y; }
    __global__ void pair(half2 a, float *y) { *y = __low2float(a); }"""
    source = Source(megaaot, text, "halves mixed pair")
    source.builds("halves(in f16, out y)", "mixed(in f16, out y)", "pair(u32 1, out y)")
    assert "points to f16, and 'x' is f32" in source.refuses("halves(in x, out y)")
    assert "holds floats of 8 or 16 bits" in source.refuses("pair(f32 1.5, out y)")


def test_the_padding_of_a_struct_must_be_where_the_compiler_has_it(megaaot):
    text = "struct S { int n; alignas(16) float *p; }; __global__ void k(S s) { *s.p = s.n; }"
    source = Source(megaaot, text, "k")
    source.builds("k({i32 1, u64 0, out x, u64 0})")
    assert "has no member at byte 8" in source.refuses("k({i32 1, out x, u64 0, u64 0})")


# As people write it: one register for two pointers, guards, labels and comments.
PTX = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry _Z4copyIfEvPKT_PS0_(.param .u64 x, .param .u64 y) { ret; }
.visible .entry scale(.param .u64 x, .param .u64 y, .param .f32 factor) {
    .reg .u64 %from, %to; .reg .f32 %v; .reg .pred %p;
    ld.param.u64 %from, [x]; ld.param.u64 %to, [y];
    setp.eq.u64 %p, %from, 0;
    @%p bra done; // st.f32 [%from], %v;
    ld.f32 %v, [%from];
done: @!%p st.f32 [%to+4], %v;
    ret;
}
.visible .entry reuse(.param .u64 x, .param .u64 y) {
    .reg .u64 %at; .reg .b32 %v;
    ld.param.u64 %at, [x]; ld.b32 %v, [%at];
    ld.param.u64 %at, [y]; st.b32 [%at], %v;
    ret;
}
"""
ENTRIES = {"copy": "_Z4copyIfEvPKT_PS0_", "scale": "scale", "reuse": "reuse"}


def test_ptx_is_checked_as_far_as_it_tells(megaaot):
    source = Source(megaaot, PTX, ENTRIES, "k.ptx")
    assert edges(source.builds(*(f"scale(in x, out y[{i}], f32 1)" for i in (0, 1)))) == []
    assert edges(source.builds(*(f"reuse(in f16, out y[{i}])" for i in (0, 1)))) == [(0, 1)]
    assert "points to f32, and 'f16' is f16" in source.refuses("scale(in f16, out y, f32 1)")
    assert "is a float, and this is an integer" in source.refuses("scale(in x, out y, i32 1)")
    assert "is only read" in source.refuses("scale(out x, out y, f32 1)")
    assert "is written" in source.refuses("scale(in x, in y, f32 1)")
    assert "points to const" in source.refuses("copy(out x, out y)")


def test_a_cubin_is_checked_as_far_as_its_names_tell(megaaot):
    (megaaot.directory / "k.ptx").write_text(PTX)
    ptxas = Path(os.environ["MEGAAOT_TOOLKIT"], "bin/ptxas")
    subprocess.run(
        [ptxas, "-arch=sm_90", "k.ptx", "-o", "k.cubin"], cwd=megaaot.directory, check=True
    )
    source = Source(megaaot, None, ENTRIES, "k.cubin")
    assert edges(source.builds(*(f"copy(in x, out y[{i}])" for i in (0, 1)))) == []
    assert edges(source.builds(*(f"scale(in f16, out y[{i}], f32 1)" for i in (0, 1)))) == [(0, 1)]
    assert "points to f32, and 'i32' is i32" in source.refuses("copy(in x, out i32)")
    assert "points to const" in source.refuses("copy(out y, in x)")
    assert "check the order of the arguments" in source.refuses("copy(inout y, in x)")


TMA = """
struct alignas(128) Map { unsigned long long opaque[16]; };
__global__ void load(const __grid_constant__ Map map) {
    asm("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%1], [%0, {%1}], [%1];" :: "l"(&map), "r"(0));
}
__global__ void store(const __grid_constant__ Map map) {
    asm("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {%1}], [%1];"
        :: "l"(&map), "r"(0));
}
"""


def test_a_tensor_map_has_a_direction(megaaot):
    source = Source(megaaot, TMA, "load store", tensor_maps={"tile": {"box": 8}})
    assert edges(source.builds(*2 * ["load(in x as tile)"], "store(out y as tile)")) == []
    assert "is written" in source.refuses("store(in x as tile)")
    assert "is only read" in source.refuses("load(out x as tile)")
