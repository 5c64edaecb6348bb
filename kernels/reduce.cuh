// Sums and maxima over groups of threads, always in one order.
#pragma once
#include "values.cuh"

struct Sum {
    __device__ static float of(float a, float b) { return a + b; }
};

struct Maximum {
    __device__ static float of(float a, float b) { return fmaxf(a, b); }
};

// Gives each thread the result for its group of `Threads` neighbours, a power of 2. The whole warp
// must call it, and for groups of more than 32 the whole block.
template <class Operation, int Threads> __device__ inline float reduce(float value) {
#pragma unroll
    for (int distance = 1; distance < Threads && distance < 32; distance *= 2)
        value = Operation::of(value, __shfl_xor_sync(~0u, value, distance));
    if constexpr (Threads > 32) {
        constexpr int warps = Threads / 32;
        __shared__ float of_warp[32];
        __syncthreads();
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
        __syncthreads();
        const float *group = of_warp + threadIdx.x / Threads * warps;
        value = reduce<Operation, warps>(group[threadIdx.x % warps]);
    }
    return value;
}

// The sum of a short tensor, in each of a block's 256 threads.
__device__ inline float sum_in_block(const f32 *values, int count) {
    require(blockDim.x == 256 && gridDim.x == 1);
    float sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += 256) sum += values[i];
    return reduce<Sum, 256>(sum);
}
