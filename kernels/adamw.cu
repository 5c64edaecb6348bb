// AdamW on f32 master weights, with clipping before it and the bf16 copy after it in the same pass.
#include "values.cuh"

/* contract
kernel: count_step(inout step)
sizes: {step: 1}
grid: 1
block: 1
*/
// A launch of its own, so that all the updates of a step can read the count at once.
__global__ void __launch_bounds__(1) count_step(int *step) {
    require(gridDim.x == 1);
    ++*step;
}

// 1 - beta^step, without the cancellation of the first steps.
__device__ inline float bias_correction(float beta, int step) { return -expm1f(step * logf(beta)); }

/* contract
kernel: adamw<G>(inout weights, out copy?, in gradient, inout mean, inout variance, in step,
  in rate, in factor?, count, beta1, beta2, epsilon, decay)
sizes:
  weights, copy, gradient, mean, variance: count
  step, rate, factor: 1
in_place: copy, gradient
grid: ceil_div(count, 2048)
block: 256
free: grid_x, block_x
*/
template <class G>
__global__ void __launch_bounds__(256)
    adamw(f32 *weights, bf16 *copy, const G *gradient, f32 *mean, f32 *variance, const int *step,
          const f32 *rate, const f32 *factor, i64 count, float beta1, float beta2, float epsilon,
          float decay) {
    const float scale = factor ? *factor : 1, kept = 1 - *rate * decay;
    const float stride = *rate / bias_correction(beta1, *step);
    const float unbias = rsqrtf(bias_correction(beta2, *step));
    for_each_piece<4>(count, [=](Piece<4> piece) {
        auto w = piece.load(weights), m = piece.load(mean), v = piece.load(variance);
        auto g = piece.load(gradient);
        g *= scale;
        for (int i = 0; i < 4; i++) {
            m[i] = beta1 * m[i] + (1 - beta1) * g[i];
            v[i] = beta2 * v[i] + (1 - beta2) * g[i] * g[i];
            w[i] = kept * w[i] - stride * m[i] * fast_inverse(sqrtf(v[i]) * unbias + epsilon);
        }
        piece.store(weights, w);
        piece.store(mean, m);
        piece.store(variance, v);
        if (copy) piece.store(copy, w);
    });
}
