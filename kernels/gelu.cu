// GELU in its tanh form. (1 + tanh u) / 2 is computed as sigmoid(2u), which doesn't cancel for
// negative inputs.
#include "columns.cuh"

// 2u = x * (LINEAR + CUBIC * x^2)
#define LINEAR 1.5957691216057308f
#define CUBIC (0.044715f * LINEAR)

__device__ inline float gelu_gate(float x) { return sigmoid(x * (LINEAR + CUBIC * x * x)); }

/* contract
kernel: gelu(in x, out y, count)
sizes: {x: count, y: count}
in_place: x, y
grid: ceil_div(count, 4096)
block: 256
free: grid_x, block_x
*/
__global__ void __launch_bounds__(256) gelu(const bf16 *x, bf16 *y, i64 count) {
    for_each_piece<8>(count, [=](Piece<8> piece) {
        auto values = piece.load(x);
        for (int i = 0; i < 8; i++) values[i] *= gelu_gate(values[i]);
        piece.store(y, values);
    });
}

/* contract
kernel: gelu_backward<Width>(in dy, in x, out dx, out partials?, rows)
sizes:
  dy, x, dx: rows, Width
  partials: grid_y, Width
whole: partials
in_place: dy, x, dx
# A block for each row of the partials or, without them, 128.
grid: ceil_div(Width, 256), max(partials / Width, 128 - 128 * partials)
block: 256
free: grid_x, grid_y
require: grid_x * 256 >= Width
*/
template <int Width>
__global__ void __launch_bounds__(256)
    gelu_backward(const bf16 *dy, const bf16 *x, bf16 *dx, f32 *partials, int rows) {
    sum_columns<Width, 8, 32, 1>(rows, partials, false, [=](Piece<8> piece) {
        const Values<8> inputs = piece.load(x);
        Values<8> gradient = piece.load(dy);
        for (int i = 0; i < 8; i++) {
            const float v = inputs[i], gate = gelu_gate(v);
            gradient[i] *= gate + gate * (1 - gate) * v * (LINEAR + 3 * CUBIC * v * v);
        }
        piece.store(dx, gradient);
        return gradient;
    });
}
