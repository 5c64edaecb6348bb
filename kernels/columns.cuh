// Column sums, for the gradients of biases and norms. Blocks write partial sums and a second launch
// adds those up: unlike atomics, that gives the same bits every time.
#pragma once
#include "values.cuh"

// A block of 256 threads takes `Lanes` pieces of N columns, and every gridDim.y-th group of rows.
// It sums what `visit` returns for each piece into row blockIdx.y of `sums`, unless that is null.
// `Unroll` rows load together, which can't be if `visit` also stores.
template <int Width, int N, int Lanes, int Unroll, class Visit>
__device__ inline void sum_columns(int rows, f32 *sums, bool accumulate, Visit visit) {
    static_assert(Width > 0 && Width % 8 == 0, "Width must be a multiple of 8");
    constexpr int columns = N * Lanes, group = 256 / Lanes;
    require(blockDim.x == 256 && gridDim.x * columns >= Width);
    const int first = blockIdx.x * columns;
    const int column = threadIdx.x % Lanes * N, row_in_group = threadIdx.x / Lanes;
    const int first_row = blockIdx.y * group + row_in_group, stride = gridDim.y * group;
    // With the count known beforehand, the compiler starts several rows' loads together.
    const int count = first + column < Width ? (rows - first_row + stride - 1) / stride : 0;
    Values<N> sum = {};
#pragma unroll Unroll
    for (int i = 0; i < count; i++)
        sum += visit(Piece<N>{i64(first_row + i * stride) * Width + first + column});
    if (!sums) return;

    __shared__ __align__(16) float of_row[group * columns];
    __syncthreads();
    Piece<N>{row_in_group * columns + column}.store(of_row, sum);
    __syncthreads();
    if (threadIdx.x >= columns || first + threadIdx.x >= Width) return;
    f32 *to = sums + i64(blockIdx.y) * Width + first + threadIdx.x;
    float total = accumulate ? *to : 0;
    for (int row = 0; row < group; row++) total += of_row[row * columns + threadIdx.x];
    *to = total;
}

// The second launch: from f32[parts, Width] to f32[Width], 32 columns to a block.
template <int Width>
__device__ inline void add_up(const f32 *partials, f32 *sums, int parts, bool accumulate) {
    require(gridDim.y == 1);
    sum_columns<Width, 4, 8, 4>(parts, sums, accumulate,
                             [=](Piece<4> piece) { return piece.load(partials); });
}
