#include "aot/compile/host_headers.h"

#include <string.h>

#include "base/status.h"

// Each may be included twice, and beside a program's own typedefs of the same names.
// clang-format off
static const char integers[] = "#pragma once\n"
                               "#include <cuda/std/cstdint>\n"
#define NAME(type) "using ::cuda::std::" #type "; namespace std { using ::" #type "; }\n"
    NAME(int8_t) NAME(int16_t) NAME(int32_t) NAME(int64_t) NAME(intptr_t) NAME(uint8_t)
    NAME(uint16_t) NAME(uint32_t) NAME(uint64_t) NAME(uintptr_t);

static const char sizes[] = "#include <cuda/std/cstddef>\n"
                            "namespace std { using ::size_t; using ::ptrdiff_t; }\n";

#define DEFAULT(name, value) "#ifndef " #name "\n#define " #name " " #value "\n#endif\n"
static const char mathematics[] = DEFAULT(INFINITY, __int_as_float(0x7f800000))
    DEFAULT(NAN, __int_as_float(0x7fc00000)) DEFAULT(M_PI, 3.14159265358979323846);

static const char floats[] = DEFAULT(FLT_MAX, 0x1.fffffep127f) DEFAULT(FLT_MIN, 0x1p-126f)
    DEFAULT(FLT_EPSILON, 0x1p-23f) DEFAULT(DBL_MAX, 0x1.fffffffffffffp1023)
    DEFAULT(DBL_MIN, 0x1p-1022) DEFAULT(DBL_EPSILON, 0x1p-52);
// clang-format on

static const char driver[] = "#pragma once\n"
                             "typedef struct alignas(128) CUtensorMap_st {\n"
                             "    unsigned long long opaque[16];\n"
                             "} CUtensorMap;\n";

// The rest of CUB launches kernels from the host.
#define CUB(name) "#include <cub/" name ".cuh>\n"
// clang-format off
static const char cub[] = CUB("block/block_load") // first, or before CUDA 12.9 it includes Thrust
    CUB("block/block_adjacent_difference") CUB("block/block_discontinuity")
    CUB("block/block_exchange") CUB("block/block_histogram")
    CUB("block/block_merge_sort") CUB("block/block_radix_sort") CUB("block/block_reduce")
    CUB("block/block_scan") CUB("block/block_store") CUB("warp/warp_exchange") CUB("warp/warp_load")
    CUB("warp/warp_merge_sort") CUB("warp/warp_reduce") CUB("warp/warp_scan") CUB("warp/warp_store");
// clang-format on

const char *host_header_text(const char *name) {
    static const struct {
        const char *names[2], *text;
    } headers[] = {
        {{"assert.h", "cassert"}, "\n"},
        {{"float.h", "cfloat"}, floats},
        {{"limits.h", "climits"}, "#include <cuda/std/climits>\n"},
        {{"math.h", "cmath"}, mathematics},
        {{"stddef.h", "cstddef"}, sizes},
        {{"stdint.h", "cstdint"}, integers},
        {{"stdio.h", "cstdio"}, "\n"},
        {{"stdlib.h", "cstdlib"}, "\n"},
        {{"string.h", "cstring"}, "\n"},
        {{"cuda.h", "cuda.h"}, driver},
        {{"cub/cub.cuh", "cub/cub.cuh"}, cub},
    };
    for (size_t i = 0; i < LENGTH(headers); i++)
        if (strcmp(name, headers[i].names[0]) == 0 || strcmp(name, headers[i].names[1]) == 0)
            return headers[i].text;
    return NULL;
}
