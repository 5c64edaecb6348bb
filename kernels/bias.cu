// The gradient of a bias: the column sums of its layer's gradient.
#include "columns.cuh"

/* contract
kernel: bias_backward<Width>(in dy, out partials, rows)
sizes:
  dy: rows, Width
  partials: grid_y, Width
whole: partials
grid: ceil_div(Width, 256), partials / Width
block: 256
free: grid_x, grid_y
require: grid_x * 256 >= Width
*/
template <int Width>
__global__ void __launch_bounds__(256) bias_backward(const bf16 *dy, f32 *partials, int rows) {
    sum_columns<Width, 8, 32, 4>(rows, partials, false,
                              [=](Piece<8> piece) { return piece.load(dy); });
}

/* contract
kernel: sum_partials<Width>(in partials, out dbias, parts, accumulate)
sizes:
  partials: parts, Width
  dbias: Width
adds: {dbias: accumulate}
in_place: partials, dbias
grid: ceil_div(Width, 32)
block: 256
free: grid_x
require: grid_x * 32 >= Width
*/
template <int Width>
__global__ void __launch_bounds__(256)
    sum_partials(const f32 *partials, f32 *dbias, int parts, bool accumulate) {
    add_up<Width>(partials, dbias, parts, accumulate);
}
