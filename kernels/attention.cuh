// Causal attention that never stores its scores (Dao, "FlashAttention-2").
//
// A block keeps `Rows` positions of one head in registers, and streams past them the positions that
// they meet. The backward is one such kernel for the queries and one for the keys and values. That
// computes the scores twice, but needs no atomics and no f32 copy of the queries' gradient.
//
// Neighbouring heads of queries may form a group that shares one head of keys and values. A block
// of the keys' backward then streams past them the queries of the whole group.
#pragma once
#include "reduce.cuh"
#include "tiles.cuh"

// For one position: the first key that its query meets, and the end of the queries that meet its
// key. Neither is ever less than that of the position before.
struct __align__(8) Reach {
    int first_key, queries_end;
};

template <int Heads, int Size, int Rows, int KeyHeads, bool Masked = false> struct Head {
    static_assert(KeyHeads > 0 && Heads % KeyHeads == 0, "Heads must be a multiple of KeyHeads");
    static_assert(Size == 32 || Size == 64 || Size == 128, "HeadSize must be 32, 64 or 128");
    static_assert(Rows == 64 || (Rows == 128 && Size <= 64),
                  "Rows must be 64, or 128 for a HeadSize of up to 64");
    enum : int { tiles = Rows / 64, warp_rows = Rows / 4 };
    enum : int { group = Heads / KeyHeads, key_width = KeyHeads * Size };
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
    unsigned head;                    // counted through the batch; for keys, its group's first
    const Reach *reaches;             // those of this sequence, if it is `Masked`

    // The blocks with the most work come first, so that the last to finish are short.
    __device__ Head(int sequence, bool holds_queries, const Reach *all_reaches = nullptr)
        : sequence(sequence), head(holds_queries ? blockIdx.x : blockIdx.x * group) {
        require(blockDim.x == 128 && gridDim.x % (holds_queries ? Heads : KeyHeads) == 0 &&
                gridDim.y == (sequence + Rows - 1) / Rows);
        block_first = (holds_queries ? gridDim.y - 1 - blockIdx.y : blockIdx.y) * Rows;
        first = block_first + threadIdx.x / 32 * warp_rows;
        reaches = Masked ? all_reaches + first_row() : nullptr;
    }

    __device__ i64 first_row() const { return i64(head / Heads) * sequence; }

    // One head's rows of a tensor of [batch, sequence, Parts, KeyHeads, Size].
    template <int Parts, class T>
    __device__ Strided<T, Parts * key_width> of(T *tensor, int part, unsigned place) const {
        return {tensor + (first_row() * Parts + part) * key_width + i64(place) * Size, sequence};
    }

    // This head's rows of y or dy, and of qkv or dqkv. `member` goes on to a later head of its
    // group.
    template <class T> __device__ auto outputs_in(T *y, int member = 0) const {
        return of<group>(y, 0, head % Heads + member);
    }
    template <class T> __device__ auto queries_in(T *qkv, int member = 0) const {
        return of<group + 2>(qkv, 0, head % Heads + member);
    }
    template <class T> __device__ auto keys_in(T *qkv) const {
        return of<group + 2>(qkv, group, head % Heads / group);
    }
    template <class T> __device__ auto values_in(T *qkv) const {
        return of<group + 2>(qkv, group + 1, head % Heads / group);
    }

    // For a tensor of [batch, Heads, sequence].
    __device__ i64 index(int position, int member = 0) const {
        return i64(head + member) * sequence + position;
    }

    __device__ Reach reach(int position) const { return reaches[min(position, sequence - 1)]; }

    // What the block must stream. Whatever `reaches` holds, it stays inside the sequence.
    __device__ int keys_begin() const {
        return Masked ? max(min(reach(block_first).first_key, block_first), 0) / span * span : 0;
    }
    __device__ int queries_end() const {
        if (!Masked) return sequence;
        return min(max(reach(block_first + Rows - 1).queries_end, block_first + 1), sequence);
    }

    // The positions of the warps that multiply as one. Only what none of them meets can be skipped.
    __device__ int group_first() const { return Math::together ? block_first : first; }
    __device__ int group_end() const { return group_first() + (Math::together ? Rows : warp_rows); }

    // The position of a lane's row r.
    __device__ int position(int r) const { return first + Result::row_of(r / 2, r % 2); }

    __device__ void store_statistic(f32 *tensor, int r, float value) const {
        if (threadIdx.x % 4 == 0 && position(r) < sequence) tensor[index(position(r))] = value;
    }

    // Hides from the warp's queries those that they don't meet of the keys that begin at `key`.
    // They all meet those from `common` on, as far as the first query.
    template <int Count>
    __device__ void hide_keys(Sums<tiles, Count> &scores, int key, int common) const {
        if (Masked && key < common)
            scores.each([&](float &score, int r, int n, int odd) {
                if (key + scores.column_of(n, odd) < reach(position(r)).first_key)
                    score = minus_infinity();
            });
        if (key + Count - 1 <= first) return;
        scores.each([&](float &score, int r, int n, int odd) {
            if (key + scores.column_of(n, odd) > position(r)) score = minus_infinity();
        });
    }

    __device__ int first_common_key() const {
        return Masked ? reach(first + warp_rows - 1).first_key : 0;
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
        const int begin = keys_begin(), common = first_common_key();
        const auto start = [&](Stage &to, int key) { to.start(keys_in(qkv), values_in(qkv), key); };
        start(stages[0], begin);
        const auto queries = Math::arrange(Math::load(queries_in(qkv), first), stages[1].staging());

        // Each row's largest score so far, in base 2, and this lane's part of its sum. The first
        // span makes that score finite, unless a mask hides all of it.
        float top[2 * tiles], sum[2 * tiles] = {};
        for (float &value : top) value = Masked ? -1e30f : minus_infinity();
        Result mixed = {};
        const auto use = [&](Stage &stage, int key) {
            if (key >= group_end()) return;
            Sums<tiles, span> scores = {};
            Math::add_dots(scores, queries, stage.first());
            Math::finish(scores);
            hide_keys(scores, key, common);
            float largest[2 * tiles] = {}, shrink[2 * tiles];
            scores.each([&](float score, int r, int n, int odd) {
                largest[r] = n || odd ? fmaxf(largest[r], score) : score;
            });
#pragma unroll
            for (int r = 0; r < 2 * tiles; r++) {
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
        Stage &spare = stream(stages, begin, min(block_first + Rows, sequence), start, use);

#pragma unroll
        for (int r = 0; r < 2 * tiles; r++) {
            const float total = reduce<Sum, 4>(sum[r]);
            store_statistic(log_sums, r, top[r] + log2f(total));
            sum[r] = fast_inverse(total);
        }
        mixed.each([&](float &value, int r, int, int) { value *= sum[r]; });
        Math::store(outputs_in(y), first, mixed, spare.staging());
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
        const int begin = keys_begin(), common = first_common_key();
        const auto start = [&](Stage &to, int key) { to.start(keys_in(qkv), values_in(qkv), key); };
        start(stages[0], begin);
        const auto loaded_q = Math::load(queries_in(qkv), first);
        const auto loaded_dy = Math::load(outputs_in(dy), first);
        const auto loaded_y = Math::load(outputs_in(y), first);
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
                hide_keys(scores, key + row, common);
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
        Stage &spare = stream(stages, begin, min(block_first + Rows, sequence), start, use);
        dq.each([](float &value, int, int, int) { value *= scale(); });
        Math::store(queries_in(dqkv), first, dq, spare.staging());
    }

    // Here the scores are transposed: a row is a key, and a column a query. Queries past the end
    // add nothing, because their dy and delta read as zeros.
    //
    // Each span of queries comes once for each head of the group, so the stream's places count
    // `group` times as fast as positions do.
    __device__ void backward_kv(const bf16 *dy, const bf16 *qkv, const f32 *log_sums,
                                const f32 *deltas, bf16 *dqkv) const {
        constexpr int count = crowded ? 16 : 32;
        __shared__ Stage stages[2];
        const int end = queries_end(), common_end = Masked ? reach(first).queries_end : 0;
        const auto query_at = [](int at) { return group > 1 ? at / (span * group) * span : at; };
        const auto start = [&](Stage &to, int place) {
            const int query = query_at(place), member = place / span % group;
            to.start(queries_in(qkv, member), outputs_in(dy, member), query);
            if (threadIdx.x >= span) return;
            const int mine = query + threadIdx.x;
            const i64 from = index(min(mine, sequence - 1), member);
            start_copy<4>(to.log_sums + threadIdx.x, log_sums + from, mine < sequence);
            start_copy<4>(to.deltas + threadIdx.x, deltas + from, mine < sequence);
        };
        start(stages[0], block_first * group);
        const auto loaded_k = Math::load(keys_in(qkv), first);
        const auto loaded_v = Math::load(values_in(qkv), first);
        const auto keys = Math::arrange(loaded_k, stages[1].staging());
        const auto values = Math::arrange(loaded_v, stages[1].staging());

        Result dk = {}, dv = {};
        const auto use = [&](Stage &stage, int place) {
            const int query = query_at(place);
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
                if (Masked && query + row + count > common_end)
                    chances.each([&](float &score, int r, int n, int odd) {
                        if (query + row + chances.column_of(n, odd) >=
                            reach(position(r)).queries_end)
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
        const int places_end = end + (group - 1) * ((end + span - 1) / span * span);
        Stage &spare = stream(stages, block_first * group, places_end, start, use);
        dk.each([](float &value, int, int, int) { value *= scale(); });
        Math::store(keys_in(dqkv), first, dk, spare.staging());
        Math::store(values_in(dqkv), first, dv, spare.staging());
    }
};
