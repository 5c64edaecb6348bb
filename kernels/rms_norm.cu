// RMSNorm of x + branch.
#include "norm.cuh"

/* contract
kernel: rms_norm<Width, T>(in x, in branch?, out sum?, in weight, out y, out statistics?, rows,
  epsilon)
sizes:
  x, branch, sum, y: rows, Width
  weight: Width
  statistics: rows, 2
unaligned: statistics
in_place: x, branch, sum, y
grid: ceil_div(rows, 8)
block: 256
free: grid_x
*/
template <int Width, class T>
__global__ void __launch_bounds__(256)
    rms_norm(const T *x, const bf16 *branch, T *sum, const f32 *weight, bf16 *y, float2 *statistics,
             int rows, float epsilon) {
    Norm<Width, T, false>::forward(x, branch, sum, weight, nullptr, y, statistics, rows, epsilon);
}

/* contract
kernel: rms_norm_backward<Width, T>(in dy, in sum, in weight, in statistics, in dsum?, out dx,
  out dbranch?, out partials, rows)
sizes:
  dy, sum, dsum, dx, dbranch: rows, Width
  weight: Width
  statistics: rows, 2
  partials: 3, grid_x, Width
whole: partials
unaligned: statistics
in_place: dy, sum, dsum, dx, dbranch
grid: partials / (3 * Width)
block: 256
free: grid_x
*/
template <int Width, class T>
__global__ void __launch_bounds__(256, 1)
    rms_norm_backward(const bf16 *dy, const T *sum, const f32 *weight, const float2 *statistics,
                      const T *dsum, T *dx, bf16 *dbranch, f32 *partials, int rows) {
    Norm<Width, T, false>::backward(dy, sum, weight, statistics, dsum, dx, dbranch, partials, rows);
}

/* contract
kernel: rms_norm_gradients<Width>(in partials, out dweight?, out dbranch_bias?, parts,
  accumulate)
sizes:
  partials: 3, parts, Width
  dweight, dbranch_bias: Width
whole: partials
adds:
  dweight, dbranch_bias: accumulate
grid: ceil_div(Width, 32)
block: 256
free: grid_x
require: grid_x * 32 >= Width
*/
template <int Width>
__global__ void __launch_bounds__(256)
    rms_norm_gradients(const f32 *partials, f32 *dweight, f32 *dbranch_bias, int parts,
                       bool accumulate) {
    norm_gradients<Width>(partials, dweight, nullptr, dbranch_bias, parts, accumulate);
}
