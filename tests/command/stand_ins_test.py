"""The headers that stand in for the host's."""

import pytest
from helpers import small

# For each header, statements that nvcc compiles after including only that one.
USES = {
    "cassert": "assert(*x > 0);",
    "cfloat": """
        static_assert(FLT_MANT_DIG == 24 && DBL_DIG == 15 && FLT_RADIX == 2, "");
        static_assert(FLT_TRUE_MIN == FLT_MIN * FLT_EPSILON && DBL_MAX_EXP == 1024, "");
        static_assert(FLT_MAX == 0x1.fffffep127f && FLT_MIN == 0x1p-126f, "");
        static_assert(DBL_MAX == 0x1.fffffffffffffp1023 && DBL_MIN == 0x1p-1022, "");
        static_assert(DBL_EPSILON == 0x1p-52 && DBL_TRUE_MIN == 0x1p-1074, "");""",
    "cinttypes": 'static_assert(sizeof("%" PRIu64) == 5 && sizeof(std::uint64_t) == 8, "");',
    "climits": 'static_assert(UINT_MAX == ~0U && LLONG_MIN < INT_MIN && CHAR_BIT == 8, "");',
    "cmath": """
        constexpr float lowest = -INFINITY;
        static_assert(lowest < -3e38f && HUGE_VALF == INFINITY && HUGE_VAL > 1e308, "");
        static_assert(float(M_SQRT1_2 * M_SQRT2) == 1 && float(M_LOG2E * M_LN2) == 1, "");
        static_assert(sizeof std::exp(1.f) == 4 && sizeof std::sqrt(2) == 8, "");
        x[1] = std::isnan(*x) ? NAN : std::abs(*x) * std::tanh(M_2_SQRTPI) + std::erff(M_E);
        x[2] = std::pow(*x, 2) + std::pow(2, threadIdx.x) + std::fmax(*x, 0.f) + log2(blockDim.x);
        using namespace std;
        x[3] = sqrt(*x) + floor(*x) + pow(*x, 0.5f) + pow(*x, 0.5);""",
    "cstddef": """
        struct Pair { char a; double b; };
        static_assert(offsetof(Pair, b) == 8 && sizeof(std::ptrdiff_t) == 8, "");
        std::nullptr_t none = nullptr;
        *x = std::to_integer<int>(std::byte{1}) + (x == none) + (x == NULL);""",
    "cstdint": """
        static_assert(UINT64_C(1) << 40 > UINT32_MAX && INT8_MIN == -128 && SIZE_MAX > 0, "");
        *x = sizeof(std::uint_fast32_t) + sizeof(int_least16_t) + sizeof(std::uintmax_t);""",
    "cstdio": 'std::printf("%f", *x);',
    "cstdlib": """
        std::free(std::malloc(std::abs(int(*x)) % RAND_MAX + EXIT_FAILURE));
        *x = uint(ushort(*x));""",
    "cstring": "std::memcpy(x, x + 1, std::size_t{4}); std::memset(x + 2, 0, 4);",
    "cuda.h": """
        static_assert(CUDA_VERSION >= 12000 && CU_TENSOR_MAP_SWIZZLE_128B == 3, "");
        static_assert(alignof(CUtensorMap) == 128 && sizeof(CUdeviceptr) == 8, "");
        #if defined(_WIN32) || defined(__stdcall)
        #error
        #endif""",
}
C_NAMES = [f"{name[1:]}.h" for name in USES if name != "cuda.h"] + ["stdbool.h"]
# Those that include a host header under NVRTC too, and others that kernels use beside them.
TOOLKITS = ["cudaTypedefs.h", "cuComplex.h", "cuda_runtime.h", "cuda_fp8.h"]
TOOLKITS += ["cuda/std/limits", "cuda/std/cfloat", "cuda_pipeline.h"]


def build(megaaot, headers, statements):
    source = "".join(f"#include <{name}>\n" for name in headers)
    source += f"__global__ void k(float *x) {{\n{statements}\n*x += 1;\n}}"
    assert "warning" not in megaaot("build", small(megaaot.directory, source)).stderr


@pytest.mark.parametrize("header", USES)
def test_a_header_gives_what_device_code_uses(megaaot, header):
    build(megaaot, [header], USES[header])


@pytest.mark.parametrize(
    "headers",
    [[*USES, *C_NAMES, *TOOLKITS], ["cuda/std/cmath", *TOOLKITS, *C_NAMES]],
    ids=["before", "after"],
)
def test_they_work_beside_the_toolkits_headers(megaaot, headers):
    build(megaaot, headers, "".join(f"{{{text}\n}}" for text in USES.values()))


def test_a_header_of_the_toolkit_finds_them(megaaot):
    build(megaaot, ["cudaTypedefs.h"], "*x = sizeof(PFN_cuTensorMapEncodeTiled_v12000);")


def test_an_older_dialect(megaaot, tmp_path):
    source = "#include <cuda.h>\n#include <float.h>\n#include <math.h>\n"
    source += "__global__ void k(float *x) { *x = x[1] ? -INFINITY : FLT_MAX / sizeof(uint64_t); }"
    megaaot("build", small(tmp_path, source, kernel="options: [-std=c++11]"))
