// Written for nvcc, with its host headers.
#include <assert.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cstdint>
#include <cub/cub.cuh>
#include <cuda.h>
#include <cuda_runtime.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

namespace cg = cooperative_groups;

static_assert(sizeof(CUtensorMap) == 128 && INT_MAX == INT32_MAX && sizeof(std::size_t) == 8);

__global__ void running_sum(const float *x, float *sums) {
    using Scan = cub::BlockScan<float, 256>;
    __shared__ Scan::TempStorage storage;
    const std::uint32_t i = threadIdx.x;
    Scan(storage).InclusiveSum(x[i], sums[i]);
}

__global__ void warp_maxima(const float *x, float *maxima) {
    const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    const uint32_t i = threadIdx.x;
    const float most = cg::reduce(warp, fmaxf(x[i], -INFINITY), cg::greater<float>());
    if (warp.thread_rank() == 0) maxima[warp.meta_group_rank()] = fminf(most, FLT_MAX);
}
