// LayerNorm (Centered) and RMSNorm, with the residual add before them fused in.
//
// A row stays in the registers of one warp, or of a few if it is wide, so memory is read once. A
// row's loads all come before its first store: that keeps them in flight together, and lets the
// stream be updated in place.
#pragma once
#include "columns.cuh"
#include "reduce.cuh"

template <int Width, class T, bool Centered> struct Norm {
    static_assert(Width > 0 && Width % 8 == 0, "Width must be a multiple of 8");
    static_assert(Width <= 8192, "Width must be at most 8192");
    enum : int { lanes = Width <= 1024 ? 32 : Width <= 2048 ? 64 : Width <= 4096 ? 128 : 256 };
    enum : int { block_rows = 256 / lanes, steps = (Width / 4 + lanes - 1) / lanes };

    // A thread's share of a row. What lies past the row's end is zero.
    using Row = Values<4>[steps];

    // Calls visit(step, piece) for this thread's pieces of a row.
    template <class Visit> __device__ static void across(int row, Visit visit) {
#pragma unroll
        for (int step = 0; step < steps; step++) {
            const int column = (step * lanes + threadIdx.x % lanes) * 4;
            if ((step + 1) * lanes * 4 <= Width || column < Width)
                visit(step, Piece<4>{i64(row) * Width + column});
        }
    }

    template <class U> __device__ static void load(Row &to, const U *tensor, int row) {
        across(row, [&](int step, Piece<4> piece) { to[step] = piece.load(tensor); });
    }

    template <class U> __device__ static void store(U *tensor, int row, const Row &from) {
        across(row, [&](int step, Piece<4> piece) { piece.store(tensor, from[step]); });
    }

    // Calls visit(step, i) for this thread's elements.
    template <class Visit> __device__ static void each(Visit visit) {
        across(0, [&](int step, Piece<4>) {
#pragma unroll
            for (int i = 0; i < 4; i++) visit(step, i);
        });
    }

    template <class Term> __device__ static float mean_of(Term term) {
        float sum = 0;
        each([&](int step, int i) { sum += term(step, i); });
        return reduce<Sum, lanes>(sum) * (1.0f / Width);
    }

    // Threads with no row left are visited too, because a wide row's sums have barriers.
    template <class Visit> __device__ static void for_each_row(int rows, Visit visit) {
        require(blockDim.x == 256);
#pragma unroll 1
        for (int first = blockIdx.x * block_rows; first < rows; first += gridDim.x * block_rows) {
            const int row = first + threadIdx.x / lanes;
            if (lanes == 32 && row >= rows) return;
            visit(row, lanes == 32 || row < rows);
        }
    }

    __device__ static void forward(const T *x, const bf16 *branch, T *sum, const f32 *weight,
                                   const f32 *bias, bf16 *y, float2 *statistics, int rows,
                                   float epsilon) {
        for_each_row(rows, [=](int row, bool exists) {
            Row v = {}, added = {}, scale, shift = {};
            if (exists) load(v, x, row);
            if (exists && branch) load(added, branch, row);
            // The backward sees the sum as it is stored, so that is what must be normalised.
            each([&](int s, int i) {
                v[s][i] += added[s][i];
                if (sizeof(T) == 2) v[s][i] = low_half(pack(v[s][i], 0));
            });
            if (exists && sum) store(sum, row, v);

            const float mean = Centered ? mean_of([&](int s, int i) { return v[s][i]; }) : 0;
            each([&](int s, int i) { v[s][i] -= mean; });
            const float variance = mean_of([&](int s, int i) { return v[s][i] * v[s][i]; });
            const float inverse = rsqrtf(variance + epsilon);
            if (!exists) return;
            load(scale, weight, 0);
            if (Centered) load(shift, bias, 0);
            each([&](int s, int i) { v[s][i] = v[s][i] * inverse * scale[s][i] + shift[s][i]; });
            store(y, row, v);
            if (statistics && threadIdx.x % lanes == 0) statistics[row] = {mean, inverse};
        });
    }

    // Adds up the block's rows of sums, into its row of partials[kind].
    __device__ static void store_partial(f32 *partials, int kind, const Row &sums) {
        __shared__ __align__(16) float of_row[block_rows * Width];
        __syncthreads();
        store(of_row, threadIdx.x / lanes, sums);
        __syncthreads();
        for (int column = threadIdx.x * 4; column < Width; column += 256 * 4) {
            Values<4> total = {};
            for (int row = 0; row < block_rows; row++)
                total += Piece<4>{row * Width + column}.load(of_row);
            Piece<4>{i64(kind * gridDim.x + blockIdx.x) * Width + column}.store(partials, total);
        }
    }

    __device__ static void backward(const bf16 *dy, const T *sum, const f32 *weight,
                                    const float2 *statistics, const T *dsum, T *dx, bf16 *dbranch,
                                    f32 *partials, int rows) {
        Row dweight = {}, dbias = {}, dbranch_bias = {};
        for_each_row(rows, [&](int row, bool exists) {
            Row total = {}, v = {}, g = {}, scale;
            float2 mean_and_inverse = {};
            if (exists && dsum) load(total, dsum, row);
            if (exists) {
                mean_and_inverse = statistics[row];
                load(v, sum, row);
                load(g, dy, row);
            }
            load(scale, weight, 0);
            const float mean = mean_and_inverse.x, inverse = mean_and_inverse.y;
            each([&](int s, int i) {
                v[s][i] = (v[s][i] - mean) * inverse;
                dweight[s][i] += g[s][i] * v[s][i];
                if (Centered) dbias[s][i] += g[s][i];
                g[s][i] *= scale[s][i];
            });
            const float level = Centered ? mean_of([&](int s, int i) { return g[s][i]; }) : 0;
            const float along = mean_of([&](int s, int i) { return g[s][i] * v[s][i]; });
            each([&](int s, int i) {
                total[s][i] += (g[s][i] - level - along * v[s][i]) * inverse;
                dbranch_bias[s][i] += total[s][i];
            });
            if (exists) store(dx, row, total);
            if (exists && dbranch) store(dbranch, row, total);
        });
        store_partial(partials, 0, dweight);
        if (Centered) store_partial(partials, 1, dbias);
        store_partial(partials, 2, dbranch_bias);
    }
};

template <int Width>
__device__ inline void norm_gradients(const f32 *partials, f32 *dweight, f32 *dbias,
                                      f32 *dbranch_bias, int parts, bool accumulate) {
    const i64 kind = i64(parts) * Width;
    if (dweight) add_up<Width>(partials, dweight, parts, accumulate);
    if (dbias) add_up<Width>(partials + kind, dbias, parts, accumulate);
    if (dbranch_bias) add_up<Width>(partials + 2 * kind, dbranch_bias, parts, accumulate);
}
