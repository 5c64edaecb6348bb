// Enough of CUDA to run the library's kernels on a CPU, one block at a time.
//
// Each thread is a coroutine that runs until it has to wait, and each warp runs as far as it can
// before the next starts. Odd blocks take warps and lanes in reverse. So a missing barrier usually
// gives a wrong result here, where a GPU would usually hide it.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

inline uint2 threadIdx, blockIdx, blockDim, gridDim;

namespace cpu {

[[noreturn]] inline void fail(const char *why) {
    std::fprintf(stderr, "block (%u, %u): %s\n", blockIdx.x, blockIdx.y, why);
    std::exit(1);
}

// Threads that have returned no longer count as members.
struct Barrier {
    unsigned members, arrived, round;

    void open_if_full() {
        if (arrived == members) arrived = 0, round++;
    }
};

struct Thread {
    jmp_buf place;
    bool started, done;
    const Barrier *awaited;
    unsigned round;
    alignas(16) char stack[64 << 10];
};

inline Thread threads[1024];
inline Barrier block, warps[32];
inline jmp_buf scheduler;
inline std::function<void()> kernel;

inline void wait_at(Barrier &barrier) {
    Thread &self = threads[threadIdx.x];
    self.awaited = &barrier, self.round = barrier.round;
    barrier.arrived++;
    barrier.open_if_full();
    if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

inline void thread_main() {
    kernel();
    threads[threadIdx.x].done = true;
    for (Barrier *barrier : {&block, &warps[threadIdx.x / 32]}) {
        barrier->members--;
        barrier->open_if_full();
    }
    _longjmp(scheduler, 1);
}

// Returns whether the thread could run. A switch by swapcontext would cost a system call.
inline bool resume(unsigned index) {
    Thread &thread = threads[index];
    if (thread.done || (thread.started && thread.awaited->round == thread.round)) return false;
    threadIdx = {index, 0};
    if (_setjmp(scheduler)) return true;
    if (thread.started) _longjmp(thread.place, 1);
    thread.started = true;
    static ucontext_t context;
    if (!context.uc_stack.ss_sp) getcontext(&context);
    context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    makecontext(&context, thread_main, 0);
    setcontext(&context);
    fail("cannot start a thread");
}

inline bool run_warp(unsigned warp, bool reverse) {
    bool ran = false;
    for (unsigned i = 0; i < 32; i++) {
        const unsigned index = warp * 32 + (reverse ? 31 - i : i);
        if (index < blockDim.x) ran |= resume(index);
    }
    return ran;
}

inline void run_block(bool reverse) {
    const unsigned count = (blockDim.x + 31) / 32;
    block = {blockDim.x};
    for (unsigned i = 0; i < count; i++) warps[i] = {std::min(32u, blockDim.x - 32 * i)};
    for (unsigned i = 0; i < blockDim.x; i++) threads[i].started = threads[i].done = false;
    while (block.members) {
        bool ran = false;
        for (unsigned i = 0; i < count; i++)
            while (run_warp(reverse ? count - 1 - i : i, reverse)) ran = true;
        if (!ran) fail("its threads wait at different barriers");
    }
}

inline void launch(uint2 grid, unsigned size, std::function<void()> call) {
    gridDim = grid, blockDim = {size, 1}, kernel = std::move(call);
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block(blockIdx.x % 2);
}

// Returns what every lane of the warp passed. Two buffers take turns, because the first lane to
// leave may come back before the last has read.
template <class T> const T *from_lanes(const T &mine) {
    static T values[32][2][32];
    Barrier &warp = warps[threadIdx.x / 32];
    if (warp.members != 32) fail("a warp's operation lacks some of its lanes");
    T *all = values[threadIdx.x / 32][warp.round % 2];
    all[threadIdx.x % 32] = mine;
    wait_at(warp);
    return all;
}

// A file's bytes, which are written back at the end.
struct Tensor {
    std::FILE *file;
    std::size_t size;
    void *data;

    Tensor(const char *path, std::size_t size)
        : file(std::fopen(path, "r+b")), size(size), data(std::malloc(size)) {
        if (!file || std::fread(data, 1, size, file) != size) fail("cannot read a tensor");
    }
    ~Tensor() {
        std::rewind(file);
        if (std::fwrite(data, 1, size, file) != size || std::fclose(file)) fail("cannot write");
        std::free(data);
    }
    template <class T> operator T *() const { return static_cast<T *>(data); }
};

} // namespace cpu

using std::max;
using std::min;

inline void __trap() { cpu::fail("trap"); }
inline void __syncthreads() { cpu::wait_at(cpu::block); }
inline void __syncwarp() { cpu::wait_at(cpu::warps[threadIdx.x / 32]); }

inline int __syncthreads_count(bool vote) {
    static int count;
    count += vote;
    __syncthreads();
    const int result = count;
    __syncthreads();
    count = 0;
    __syncthreads();
    return result;
}

inline float __shfl_xor_sync(unsigned, float value, int distance) {
    return cpu::from_lanes(value)[threadIdx.x % 32 ^ distance];
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const bool *votes = cpu::from_lanes(vote);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; lane++) lanes |= unsigned(votes[lane]) << lane;
    return lanes;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline void sincospif(float x, float *sine, float *cosine) {
    *sine = std::sin(M_PI * x), *cosine = std::cos(M_PI * x);
}
