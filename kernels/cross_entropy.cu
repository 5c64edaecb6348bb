// Softmax and cross-entropy in one, a block to a row of logits.
//
// The gradient needs each logit a second time, after the row's sum is known. The start of the row
// waits in registers, and the rest is read again while it is still in the L2 cache. Keeping more
// would leave room for only one block on a multiprocessor, and nothing to load while that computes.
#include "reduce.cuh"

template <int Vocabulary, int Width> struct Logits {
    static_assert(Width > 0 && Width % 8 == 0, "Width must be a multiple of 8: pad the logits");
    static_assert(Vocabulary > 0 && Vocabulary <= Width, "Vocabulary must be from 1 to Width");
    enum : int { threads = 512, steps = (Width / 8 + threads - 1) / threads };
    enum : int { kept_steps = steps < 8 ? steps : 8 };

    const bf16 *row;
    uint4 kept[kept_steps];

    __device__ explicit Logits(const bf16 *logits) : row(logits + i64(blockIdx.x) * Width) {
        require(blockDim.x == threads);
    }

    __device__ static int column_of(int step) { return (step * threads + threadIdx.x) * 8; }

    __device__ uint4 load(int step) const {
        const int column = column_of(step);
        if ((step + 1) * threads * 8 > Width && column >= Width) return {};
        return *reinterpret_cast<const uint4 *>(row + column);
    }

    // Whatever lies past the vocabulary has no chance.
    __device__ static Values<8> logits_of(uint4 bits, int step) {
        Values<8> values = widen(bits);
        if ((step + 1) * threads * 8 > Vocabulary)
            for (int i = 0; i < 8; i++)
                if (column_of(step) + i >= Vocabulary) values[i] = minus_infinity();
        return values;
    }

    // log2 of the sum of the row's exponentials, in one pass. It has barriers.
    __device__ float log_sum() {
        float top = -1e30f, sum = 0; // finite, so that logits of minus infinity give no NaN
        const auto add = [&](const Values<8> &values) {
            float largest = values[0];
            for (int i = 1; i < 8; i++) largest = fmaxf(largest, values[i]);
            const float new_top = fmaxf(top, largest * LOG2_E);
            sum *= fast_exp2(top - new_top);
            top = new_top;
            for (int i = 0; i < 8; i++) sum += fast_exp2(values[i] * LOG2_E - top);
        };
#pragma unroll
        for (int step = 0; step < kept_steps; step++) kept[step] = load(step);
#pragma unroll
        for (int step = 0; step < kept_steps; step++) add(logits_of(kept[step], step));
#pragma unroll 8
        for (int step = kept_steps; step < steps; step++) add(logits_of(load(step), step));
        const float row_top = reduce<Maximum, threads>(top);
        return row_top + log2f(reduce<Sum, threads>(sum * fast_exp2(top - row_top)));
    }

    // Writes the row's loss, and returns log_sum().
    __device__ float score(int target, f32 *losses) {
        const bool known = target >= 0 && target < Vocabulary;
        // Read before the barriers, after which the gradient may replace it.
        const float chosen = known && threadIdx.x == 0 ? low_half(row[target].bits) : 0;
        const float total = log_sum();
        if (threadIdx.x == 0)
            losses[blockIdx.x] = known ? total / LOG2_E - chosen : target < 0 ? 0 : not_a_number();
        return total;
    }

    __device__ void store_gradient(bf16 *to, int target, float total, float scale) {
        const auto store = [&](uint4 bits, int step) {
            const int column = column_of(step);
            if ((step + 1) * threads * 8 > Width && column >= Width) return;
            Values<8> values = logits_of(bits, step);
            for (int i = 0; i < 8; i++) values[i] = fast_exp2(values[i] * LOG2_E - total);
            if (unsigned(target) - column < 8)
                for (int i = 0; i < 8; i++) values[i] -= column + i == target;
            values *= scale;
            Piece<8>{column}.store(to, values);
        };
        // Each register that is written out takes a piece of the rest, which loads meanwhile.
#pragma unroll
        for (int first = 0; first < steps; first += kept_steps) {
#pragma unroll
            for (int i = 0; i < kept_steps; i++) {
                if (first + i >= steps) break;
                forget(kept[i]);
                store(kept[i], first + i);
                if (first + i + kept_steps < steps) kept[i] = load(first + i + kept_steps);
            }
        }
    }
};

/* contract
kernel: cross_entropy<Vocabulary, Width>(in logits, in targets, out losses)
sizes:
  logits: grid_x, Width
  targets, losses: grid_x
whole: logits, targets, losses
unaligned: targets, losses
grid: logits / Width
block: 512
free: grid_x
*/
template <int Vocabulary, int Width>
__global__ void __launch_bounds__(512, 2)
    cross_entropy(const bf16 *logits, const int *targets, f32 *losses) {
    Logits<Vocabulary, Width>(logits).score(targets[blockIdx.x], losses);
}

/* contract
kernel: cross_entropy_backward<Vocabulary, Width>(inout logits, in targets, out losses, scale)
sizes:
  logits: grid_x, Width
  targets, losses: grid_x
whole: logits, targets, losses
unaligned: targets, losses
grid: logits / Width
block: 512
free: grid_x
*/
template <int Vocabulary, int Width>
__global__ void __launch_bounds__(512, 2)
    cross_entropy_backward(bf16 *logits, const int *targets, f32 *losses, float scale) {
    Logits<Vocabulary, Width> row(logits);
    const int target = targets[blockIdx.x];
    const float total = row.score(target, losses);
    row.store_gradient(logits + i64(blockIdx.x) * Width, target, total,
                       target < 0            ? 0
                       : target < Vocabulary ? scale
                                             : not_a_number());
}

/* contract
kernel: sum_losses(in losses, out loss, rows, scale, accumulate)
sizes: {losses: rows, loss: 1}
unaligned: losses
adds: {loss: accumulate}
in_place: losses, loss
grid: 1
block: 256
*/
__global__ void __launch_bounds__(256)
    sum_losses(const f32 *losses, f32 *loss, int rows, float scale, bool accumulate) {
    const float sum = sum_in_block(losses, rows);
    if (threadIdx.x == 0) *loss = (accumulate ? *loss : 0) + scale * sum;
}
