// Causal attention that never stores its scores (Dao, "FlashAttention-2").
//
// A block keeps `Rows` positions of one head in registers, and streams past them the positions that
// they meet. The backward is one such kernel for the queries and one for the keys and values. That
// computes the scores twice, but needs no atomics and no f32 copy of the queries' gradient.
#include "reduce.cuh"
#include "tiles.cuh"

template <int Heads, int Size, int Rows> struct Head {
    static_assert(Size == 32 || Size == 64 || Size == 128, "HeadSize must be 32, 64 or 128");
    static_assert(Rows == 64 || (Rows == 128 && Size <= 64),
                  "Rows must be 64, or 128 for a HeadSize of up to 64");
    enum : int { tiles = Rows / 64, warp_rows = Rows / 4, width = Heads * Size };
    enum : int { span = Size == 128 ? 32 : 64 };     // positions to a stage
    enum : int { crowded = tiles > 1 || Size > 64 }; // registers are short
    using Math = Warp<tiles, Size>;
    using Result = Sums<tiles, Size>;

    // 1 / sqrt(Size), and the same for scores in base 2.
    __device__ static float scale() {
        return Size == 32 ? 0.1767766953f : Size == 64 ? 0.125f : 0.0883883476f;
    }
    __device__ static float scale2() { return scale() * LOG2_E; }

    // Keys and their values, or queries and their gradients. One stage loads while the other is
    // used.
    struct __align__(1024) Stage {
        bf16 rows[2 * span * Math::pitch];
        float log_sums[span], deltas[span];

        __device__ bf16 *first(int row = 0) { return rows + row * Math::stream_pitch; }
        __device__ bf16 *second(int row = 0) { return first(span + row); }
        __device__ bf16 *staging() { return rows + threadIdx.x / 32 * warp_rows * Math::pitch; }

        template <class A, class B> __device__ void start(A a, B b, int position) {
            Math::template start_rows<span>(first(), a, position);
            Math::template start_rows<span>(second(), b, position);
        }
    };

    int sequence, block_first, first; // `first` is the warp's first position

    // The blocks with the most work come first, so that the last to finish are short.
    __device__ Head(int sequence, bool late_is_long) : sequence(sequence) {
        require(blockDim.x == 128 && gridDim.x % Heads == 0 &&
                gridDim.y == (sequence + Rows - 1) / Rows);
        block_first = (late_is_long ? gridDim.y - 1 - blockIdx.y : blockIdx.y) * Rows;
        first = block_first + threadIdx.x / 32 * warp_rows;
    }

    // This head's rows of a tensor of [batch, sequence, Parts, Heads, Size].
    template <int Parts, class T>
    __device__ Strided<T, Parts * width> of(T *tensor, int part = 0) const {
        const i64 row = i64(blockIdx.x / Heads) * sequence;
        return {tensor + (row * Parts + part) * width + blockIdx.x % Heads * Size, sequence};
    }

    // For a tensor of [batch, Heads, sequence].
    __device__ i64 index(int position) const { return i64(blockIdx.x) * sequence + position; }

    // The positions of the warps that multiply as one. Only what none of them meets can be skipped.
    __device__ int group_first() const { return Math::together ? block_first : first; }
    __device__ int group_end() const { return group_first() + (Math::together ? Rows : warp_rows); }

    // The position of a lane's row r.
    __device__ int position(int r) const { return first + Result::row_of(r / 2, r % 2); }

    __device__ void store_statistic(f32 *tensor, int r, float value) const {
        if (threadIdx.x % 4 == 0 && position(r) < sequence) tensor[index(position(r))] = value;
    }

    // Hides from the warp's queries the later ones of the keys that begin at `key`.
    template <int Count>
    __device__ void hide_later_keys(Sums<tiles, Count> &scores, int key) const {
        if (key + Count - 1 <= first) return;
        scores.each([&](float &score, int r, int n, int odd) {
            if (key + scores.column_of(n, odd) > position(r)) score = minus_infinity();
        });
    }

    // Calls use(stage, position) for each span from `begin` to `end`, while start(stage, position)
    // loads the next. The first must be loading into stages[0]. Returns a stage that is now free.
    template <class Start, class Use>
    __device__ static Stage &stream(Stage (&stages)[2], int begin, int end, Start start, Use use) {
        int current = 0;
#pragma unroll 1
        for (int position = begin; position < end; position += span, current ^= 1) {
            Math::finish_rows();
            if (position + span < end) start(stages[current ^ 1], position + span);
            use(stages[current], position);
        }
        return stages[current];
    }

    __device__ void forward(const bf16 *qkv, bf16 *y, f32 *log_sums) const {
        __shared__ Stage stages[2];
        const auto start = [&](Stage &to, int key) { to.start(of<3>(qkv, 1), of<3>(qkv, 2), key); };
        start(stages[0], 0);
        const auto queries = Math::arrange(Math::load(of<3>(qkv), first), stages[1].staging());

        // Each row's largest score so far, in base 2, and this lane's part of its sum.
        float top[2 * tiles], sum[2 * tiles] = {};
        for (float &value : top) value = minus_infinity();
        Result mixed = {};
        const auto use = [&](Stage &stage, int key) {
            if (key >= group_end()) return;
            Sums<tiles, span> scores = {};
            Math::add_dots(scores, queries, stage.first());
            Math::finish(scores);
            hide_later_keys(scores, key);
            float largest[2 * tiles] = {}, shrink[2 * tiles];
            scores.each([&](float score, int r, int n, int odd) {
                largest[r] = n || odd ? fmaxf(largest[r], score) : score;
            });
#pragma unroll
            for (int r = 0; r < 2 * tiles; r++) {
                // Every row meets key 0 in the first span, so this is finite.
                const float new_top = fmaxf(top[r], scale2() * reduce<Maximum, 4>(largest[r]));
                shrink[r] = fast_exp2(top[r] - new_top);
                top[r] = new_top;
                sum[r] *= shrink[r];
            }
            mixed.each([&](float &value, int r, int, int) { value *= shrink[r]; });
            scores.each([&](float &score, int r, int, int) {
                score = fast_exp2(score * scale2() - top[r]);
                sum[r] += score;
            });
            Math::add_rows(mixed, scores, stage.second());
            Math::finish(mixed);
        };
        Stage &spare = stream(stages, 0, min(block_first + Rows, sequence), start, use);

#pragma unroll
        for (int r = 0; r < 2 * tiles; r++) {
            const float total = reduce<Sum, 4>(sum[r]);
            store_statistic(log_sums, r, top[r] + log2f(total));
            sum[r] = fast_inverse(total);
        }
        mixed.each([&](float &value, int r, int, int) { value *= sum[r]; });
        Math::store(of<1>(y), first, mixed, spare.staging());
    }

    // The dot product of row r of a with row r of b.
    __device__ static float dot(const typename Math::Operand &a, const typename Math::Operand &b,
                                int r) {
        float sum = 0;
#pragma unroll
        for (int k = 0; k < Size / 16; k++)
#pragma unroll
            for (int i = r % 2; i < 4; i += 2) {
                const unsigned u = a.at[r / 2][k][i], v = b.at[r / 2][k][i];
                sum += low_half(u) * low_half(v) + high_half(u) * high_half(v);
            }
        return reduce<Sum, 4>(sum);
    }

    // A score's gradient is chance * (dy . value - delta), where a query's delta is dy . y.
    __device__ void backward_q(const bf16 *dy, const bf16 *qkv, const bf16 *y, const f32 *log_sums,
                               f32 *deltas, bf16 *dqkv) const {
        constexpr int count = crowded ? 32 : 64;
        __shared__ Stage stages[2];
        const auto start = [&](Stage &to, int key) { to.start(of<3>(qkv, 1), of<3>(qkv, 2), key); };
        start(stages[0], 0);
        const auto loaded_q = Math::load(of<3>(qkv), first);
        const auto loaded_dy = Math::load(of<1>(dy), first), loaded_y = Math::load(of<1>(y), first);
        float log_sum[2 * tiles], delta[2 * tiles];
#pragma unroll
        for (int r = 0; r < 2 * tiles; r++)
            log_sum[r] = position(r) < sequence ? log_sums[index(position(r))] : 0;
        const auto queries = Math::arrange(loaded_q, stages[1].staging());
        const auto gradients = Math::arrange(loaded_dy, stages[1].staging());
        const auto outputs = Math::arrange(loaded_y, stages[1].staging());
#pragma unroll
        for (int r = 0; r < 2 * tiles; r++) {
            delta[r] = dot(gradients, outputs, r);
            store_statistic(deltas, r, delta[r]);
        }

        Result dq = {};
        const auto use = [&](Stage &stage, int key) {
#pragma unroll
            for (int row = 0; row < span; row += count) {
                if (key + row >= group_end()) return;
                Sums<tiles, count> scores = {}, dscores = {};
                Math::add_dots(scores, queries, stage.first(row));
                Math::finish(scores);
                hide_later_keys(scores, key + row);
                Math::add_dots(dscores, gradients, stage.second(row));
                scores.each([&](float &value, int r, int, int) {
                    value = fast_exp2(value * scale2() - log_sum[r]);
                });
                Math::finish(dscores);
                dscores.each([&](float &value, int r, int n, int odd) {
                    value = scores.get(r, n, odd) * (value - delta[r]);
                });
                Math::add_rows(dq, dscores, stage.first(row));
                Math::finish(dq);
            }
        };
        Stage &spare = stream(stages, 0, min(block_first + Rows, sequence), start, use);
        dq.each([](float &value, int, int, int) { value *= scale(); });
        Math::store(of<3>(dqkv), first, dq, spare.staging());
    }

    // Here the scores are transposed: a row is a key, and a column a query. Queries past the end
    // add nothing, because their dy and delta read as zeros.
    __device__ void backward_kv(const bf16 *dy, const bf16 *qkv, const f32 *log_sums,
                                const f32 *deltas, bf16 *dqkv) const {
        constexpr int count = crowded ? 16 : 32;
        __shared__ Stage stages[2];
        const auto start = [&](Stage &to, int query) {
            to.start(of<3>(qkv), of<1>(dy), query);
            if (threadIdx.x >= span) return;
            const int mine = query + threadIdx.x;
            const i64 from = index(min(mine, sequence - 1));
            start_copy<4>(to.log_sums + threadIdx.x, log_sums + from, mine < sequence);
            start_copy<4>(to.deltas + threadIdx.x, deltas + from, mine < sequence);
        };
        start(stages[0], block_first);
        const auto loaded_k = Math::load(of<3>(qkv, 1), first);
        const auto loaded_v = Math::load(of<3>(qkv, 2), first);
        const auto keys = Math::arrange(loaded_k, stages[1].staging());
        const auto values = Math::arrange(loaded_v, stages[1].staging());

        Result dk = {}, dv = {};
        const auto use = [&](Stage &stage, int query) {
#pragma unroll
            for (int row = 0; row < span; row += count) {
                if (query + row + count <= group_first()) continue;
                Sums<tiles, count> chances = {}, dscores = {};
                const auto of_query = [&](const float *statistic, int n, int odd) {
                    const float *pair = statistic + row + chances.column_of(n, 0);
                    const float2 both = *reinterpret_cast<const float2 *>(pair);
                    return odd ? both.y : both.x;
                };
                Math::add_dots(chances, keys, stage.first(row));
                Math::finish(chances);
                if (query + row < first + warp_rows - 1)
                    chances.each([&](float &score, int r, int n, int odd) {
                        if (query + row + chances.column_of(n, odd) < position(r))
                            score = minus_infinity();
                    });
                Math::add_dots(dscores, values, stage.second(row));
                chances.each([&](float &value, int, int n, int odd) {
                    value = fast_exp2(value * scale2() - of_query(stage.log_sums, n, odd));
                });
                Math::add_rows(dv, chances, stage.second(row));
                Math::template finish<1>(dscores);
                dscores.each([&](float &value, int r, int n, int odd) {
                    value = chances.get(r, n, odd) * (value - of_query(stage.deltas, n, odd));
                });
                Math::add_rows(dk, dscores, stage.first(row));
                Math::finish(dv);
                Math::finish(dk);
            }
        };
        Stage &spare = stream(stages, block_first, sequence, start, use);
        dk.each([](float &value, int, int, int) { value *= scale(); });
        Math::store(of<3>(dqkv, 1), first, dk, spare.staging());
        Math::store(of<3>(dqkv, 2), first, dv, spare.staging());
    }
};

/* contract
kernel: attention<Heads, HeadSize, Rows>(in qkv, out y, out log_sums, sequence)
sizes:
  qkv: grid_x / Heads, sequence, 3 * Heads * HeadSize
  y: grid_x / Heads, sequence, Heads * HeadSize
  log_sums: grid_x / Heads, Heads, sequence
whole: qkv, y, log_sums
unaligned: log_sums
grid: max(qkv / (3 * Heads * HeadSize * max(sequence, 1)), 1) * Heads, ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % Heads == 0]
*/
template <int Heads, int HeadSize, int Rows>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows>::crowded ? 2 : 4))
    attention(const bf16 *qkv, bf16 *y, f32 *log_sums, int sequence) {
    Head<Heads, HeadSize, Rows>(sequence, true).forward(qkv, y, log_sums);
}

/* contract
kernel: attention_backward_q<Heads, HeadSize, Rows>(in dy, in qkv, in y, in log_sums,
  out deltas, out dqkv, sequence)
sizes:
  qkv, dqkv: grid_x / Heads, sequence, 3 * Heads * HeadSize
  dy, y: grid_x / Heads, sequence, Heads * HeadSize
  log_sums, deltas: grid_x / Heads, Heads, sequence
whole: qkv, dqkv, dy, y, log_sums, deltas
unaligned: log_sums, deltas
grid: max(qkv / (3 * Heads * HeadSize * max(sequence, 1)), 1) * Heads, ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % Heads == 0]
*/
template <int Heads, int HeadSize, int Rows>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows>::crowded ? 2 : 3))
    attention_backward_q(const bf16 *dy, const bf16 *qkv, const bf16 *y, const f32 *log_sums,
                         f32 *deltas, bf16 *dqkv, int sequence) {
    Head<Heads, HeadSize, Rows>(sequence, true).backward_q(dy, qkv, y, log_sums, deltas, dqkv);
}

/* contract
kernel: attention_backward_kv<Heads, HeadSize, Rows>(in dy, in qkv, in log_sums, in deltas,
  inout dqkv, sequence)
sizes:
  qkv, dqkv: grid_x / Heads, sequence, 3 * Heads * HeadSize
  dy: grid_x / Heads, sequence, Heads * HeadSize
  log_sums, deltas: grid_x / Heads, Heads, sequence
whole: qkv, dqkv, dy, log_sums, deltas
unaligned: log_sums, deltas
grid: max(qkv / (3 * Heads * HeadSize * max(sequence, 1)), 1) * Heads, ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % Heads == 0]
*/
template <int Heads, int HeadSize, int Rows>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows>::crowded ? 2 : 3))
    attention_backward_kv(const bf16 *dy, const bf16 *qkv, const f32 *log_sums, const f32 *deltas,
                          bf16 *dqkv, int sequence) {
    Head<Heads, HeadSize, Rows>(sequence, false).backward_kv(dy, qkv, log_sums, deltas, dqkv);
}
