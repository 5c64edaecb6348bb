// The gradient of a bias: the column sums of its layer's gradient.
#include "columns.cuh"

template <int Width>
__global__ void __launch_bounds__(256) bias_backward(const bf16 *dy, f32 *partials, int rows) {
    sum_columns<Width, 8, 32, 4>(rows, partials, false,
                              [=](Piece<8> piece) { return piece.load(dy); });
}

template <int Width>
__global__ void __launch_bounds__(256)
    sum_partials(const f32 *partials, f32 *dbias, int parts, bool accumulate) {
    add_up<Width>(partials, dbias, parts, accumulate);
}
