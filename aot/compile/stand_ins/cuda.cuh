// cuda.h: the types and constants of the toolkit's own.
#pragma once
#include <stdint.h>
#include <stdlib.h>

#if __has_include(<cuda.h>)
#define CUtensorMap_st __megaaot_unused_st
#define CUtensorMap __megaaot_unused
#include <cuda.h> // as host_header_adapt gives it
#undef CUtensorMap
#undef CUtensorMap_st
#undef CUDAAPI
#define CUDAAPI
#endif

// Launches align it as CUDA 13 does, where CUDA 12's header says 64.
typedef struct alignas(128) CUtensorMap_st {
    unsigned long long opaque[16];
} CUtensorMap;
