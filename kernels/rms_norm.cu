// RMSNorm of x + branch.
#include "norm.cuh"

template <int Width, class T>
__global__ void __launch_bounds__(256)
    rms_norm(const T *x, const bf16 *branch, T *sum, const f32 *weight, bf16 *y, float2 *statistics,
             int rows, float epsilon) {
    Norm<Width, T, false>::forward(x, branch, sum, weight, nullptr, y, statistics, rows, epsilon);
}

template <int Width, class T>
__global__ void __launch_bounds__(256, 1)
    rms_norm_backward(const bf16 *dy, const T *sum, const f32 *weight, const float2 *statistics,
                      const T *dsum, T *dx, bf16 *dbranch, f32 *partials, int rows) {
    Norm<Width, T, false>::backward(dy, sum, weight, statistics, dsum, dx, dbranch, partials, rows);
}

template <int Width>
__global__ void __launch_bounds__(256)
    rms_norm_gradients(const f32 *partials, f32 *dweight, f32 *dbranch_bias, int parts,
                       bool accumulate) {
    norm_gradients<Width>(partials, dweight, nullptr, dbranch_bias, parts, accumulate);
}
