// SwiGLU: each row holds Width gates and then Width values, and y = silu(gate) * value.
#include "values.cuh"

// Calls visit(output, gates, values) with pieces that belong together.
template <int Width, class Visit> __device__ inline void for_each_gate(int rows, Visit visit) {
    static_assert(Width > 0 && Width % 8 == 0, "Width must be a multiple of 8");
    for_each_piece<8>(i64(rows) * Width, [=](Piece<8> piece) {
        const i64 start = piece.start + piece.start / Width * Width;
        visit(piece, Piece<8>{start}, Piece<8>{start + Width});
    });
}

/* contract
kernel: swiglu<Width>(in x, out y, rows)
sizes:
  x: rows, 2 * Width
  y: rows, Width
grid: ceil_div(rows * Width, 2048)
block: 256
free: grid_x, block_x
*/
template <int Width>
__global__ void __launch_bounds__(256) swiglu(const bf16 *x, bf16 *y, int rows) {
    for_each_gate<Width>(rows, [=](Piece<8> output, Piece<8> gates, Piece<8> values) {
        const auto gate = gates.load(x);
        auto value = values.load(x);
        for (int i = 0; i < 8; i++) value[i] *= gate[i] * sigmoid(gate[i]);
        output.store(y, value);
    });
}

/* contract
kernel: swiglu_backward<Width>(in dy, in x, out dx, rows)
sizes:
  dy: rows, Width
  x, dx: rows, 2 * Width
in_place: x, dx
grid: ceil_div(rows * Width, 2048)
block: 256
free: grid_x, block_x
*/
template <int Width>
__global__ void __launch_bounds__(256)
    swiglu_backward(const bf16 *dy, const bf16 *x, bf16 *dx, int rows) {
    for_each_gate<Width>(rows, [=](Piece<8> output, Piece<8> gates, Piece<8> values) {
        const auto gate = gates.load(x), value = values.load(x);
        auto dgate = output.load(dy), dvalue = dgate;
        for (int i = 0; i < 8; i++) {
            const float open = sigmoid(gate[i]);
            dgate[i] *= value[i] * open * (1 + gate[i] * (1 - open));
            dvalue[i] *= gate[i] * open;
        }
        gates.store(dx, dgate);
        values.store(dx, dvalue);
    });
}
