// The tensor cores of sm_90a, which multiply for four warps at once, in the background, and read
// their right operand from shared memory. tests/kernels/cpu/wgmma.cuh says what these do.
#pragma once
#include "ptx.cuh"

// Lets the tensor cores see what this thread has put in shared memory. A barrier must follow.
__device__ inline void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving the use of a register across the nearest of the calls below.
__device__ inline void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(unsigned &value) { asm volatile("" : "+r"(value)::"memory"); }

// A zero that the assembler can neither know nor hoist out of a loop: the multiprocessor's number
// may change at any time.
__device__ inline unsigned unknown_zero() {
    unsigned number;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
    return number >> 31;
}

__device__ inline void begin_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_batch() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last `Pending` batches.
template <int Pending> __device__ inline void finish_batches() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Starts to put a times b in c, or if `adds`, to add it. c and a lie in each warp as for mma.
//
// b is `offset` bytes into rows of 64 elements, whose 16-byte pieces have their place XORed with
// their row's, in groups of 8 rows that are aligned to 1024 bytes. Its rows are the columns of c,
// unless it is `Transposed`.
template <bool Transposed, int Tiles>
__device__ inline void start_mma(float (&c)[Tiles][4], const unsigned (&a)[4], const void *b,
                                 int offset, bool adds) {
    // The address and two strides, here both a group's size, in units of 16 bytes; and the swizzle.
    const unsigned long long descriptor =
        (shared_address(b) / 16 + offset / 16 + (64u << 16)) | 64ull << 32 | 1ull << 62;
#define TILE(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define OPERANDS                                                                                   \
    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(Transposed)),             \
        "r"(int(adds))
    static_assert(Tiles == 4 || Tiles == 8);
    if constexpr (Tiles == 4)
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %22, 0;"
                     "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
                     "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, "
                     "%15}, {%16, %17, %18, %19}, %20, adds, 1, 1, %21; }"
                     : TILE(0), TILE(1), TILE(2), TILE(3)
                     : OPERANDS);
    else
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %38, 0;"
                     "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
                     "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                     "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
                     "%30, %31}, {%32, %33, %34, %35}, %36, adds, 1, 1, %37; }"
                     : TILE(0), TILE(1), TILE(2), TILE(3), TILE(4), TILE(5), TILE(6), TILE(7)
                     : OPERANDS);
#undef TILE
#undef OPERANDS
}
