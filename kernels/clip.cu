// Clipping by the norm of all gradients together.
#include "reduce.cuh"

/* contract
kernel: sum_squares<G>(in gradient, out partials, count)
sizes: {gradient: count, partials: grid_x}
whole: partials
unaligned: partials
grid: partials
block: 256
free: grid_x
*/
template <class G>
__global__ void __launch_bounds__(256) sum_squares(const G *gradient, f32 *partials, i64 count) {
    require(blockDim.x == 256);
    float sum = 0;
    for_each_piece<8, 4>(count, [&](Piece<8> piece) {
        const auto values = piece.load(gradient);
        for (int i = 0; i < 8; i++) sum += values[i] * values[i];
    });
    sum = reduce<Sum, 256>(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

/* contract
kernel: clip_factor(in partials, out norm, out factor, parts, max_norm)
sizes: {partials: parts, norm: 1, factor: 1}
unaligned: partials
in_place: partials, norm, factor
grid: 1
block: 256
*/
__global__ void __launch_bounds__(256)
    clip_factor(const f32 *partials, f32 *norm, f32 *factor, int parts, float max_norm) {
    const float length = sqrtf(sum_in_block(partials, parts));
    if (threadIdx.x != 0) return;
    const float ratio = max_norm / (length + 1e-6f);
    *norm = length;
    *factor = ratio > 1 ? 1 : ratio; // fminf would hide a NaN
}

/* contract
kernel: clip<G>(inout gradient, in factor, count)
sizes: {gradient: count, factor: 1}
grid: ceil_div(count, 1024)
block: 256
free: grid_x, block_x
*/
template <class G>
__global__ void __launch_bounds__(256) clip(G *gradient, const f32 *factor, i64 count) {
    constexpr int size = 16 / sizeof(G);
    const float scale = *factor;
    for_each_piece<size>(count, [=](Piece<size> piece) {
        auto values = piece.load(gradient);
        values *= scale;
        piece.store(gradient, values);
    });
}
