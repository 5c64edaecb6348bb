// Matrices of bf16 on their way from memory, through shared memory, to the tensor cores and back.
//
// A block has four warps. Each keeps `Tiles` tiles of 16 rows in registers, and multiplies them by
// rows that stream through shared memory. All these rows have `Size` elements.
#pragma once
#include "values.cuh"
#include "wgmma.cuh"

// Rows in global memory, `Stride` elements apart. Those from `count` on read as zeros.
template <class T, int Stride> struct Strided {
    T *first;
    int count;

    __device__ T *row(int index) const { return first + i64(index) * Stride; }
};

// A warp's 16 * Tiles rows of f32, as the tensor cores spread them over its lanes: at[t][n][i] is
// in row row_of(t, i / 2) and column column_of(n, i % 2). So four neighbouring lanes share a row.
template <int Tiles, int Columns> struct Sums {
    float at[Tiles][Columns / 8][4];

    __device__ static int row_of(int tile, int half) {
        return tile * 16 + half * 8 + threadIdx.x % 32 / 4;
    }
    __device__ static int column_of(int n, int odd) { return n * 8 + threadIdx.x % 4 * 2 + odd; }

    // Calls visit(value, r, n, odd) for this lane's elements. r counts its 2 * Tiles rows.
    template <class Visit> __device__ void each(Visit visit) {
#pragma unroll
        for (int r = 0; r < 2 * Tiles; r++)
#pragma unroll
            for (int n = 0; n < Columns / 8; n++)
#pragma unroll
                for (int odd = 0; odd < 2; odd++) visit(get(r, n, odd), r, n, odd);
    }

    __device__ float &get(int r, int n, int odd) { return at[r / 2][n][r % 2 * 2 + odd]; }
};

template <int Tiles, int Size> struct Warp {
    // With 16 bytes of padding, the 8 rows of a matrix lie in different banks.
    enum : int { pitch = Size + 8, row_lanes = Size / 8 };
    enum : int { rows_at_once = 32 / row_lanes, pieces = 16 * Tiles / rows_at_once };

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // The block's warps multiply together, in the background: all must make the same calls.
    enum : bool { together = Size == 64 && Tiles == 1 };
#else
    enum : bool { together = false };
#endif
    // Rows that stream past are then laid out as start_mma needs.
    enum : int { stream_pitch = together ? Size : pitch };

    // The warp's rows as they come from memory, 16 bytes to a lane at a time.
    struct Loaded {
        uint4 at[pieces];
    };

    // The same as a left operand: at[t][k][i] holds two elements of row_of(t, i % 2).
    struct Operand {
        unsigned at[Tiles][Size / 16][4];
    };

    __device__ static int lane() { return threadIdx.x % 32; }
    __device__ static int piece_row(int piece) { return piece * rows_at_once + lane() / row_lanes; }
    __device__ static int piece_column() { return lane() % row_lanes * 8; }

    // The whole block starts to copy `Count` rows, from `first` on, into shared memory.
    template <int Count, class From>
    __device__ static void start_rows(bf16 *to, From from, int first) {
        constexpr int at_once = 128 / row_lanes;
        const int row = threadIdx.x / row_lanes;
        const bf16 *source = from.row(first + row) + piece_column();
        to += row * stream_pitch + (together ? piece_column() ^ row % 8 * 8 : piece_column());
#pragma unroll
        for (int i = 0; i < Count; i += at_once) {
            const bool exists = first + row + i < from.count;
            start_copy<16>(to + i * stream_pitch, exists ? From{source}.row(i) : from.first,
                           exists);
        }
    }

    __device__ static void finish_rows() {
        finish_copies();
        if constexpr (together) publish_shared();
        __syncthreads();
    }

    template <class From> __device__ static Loaded load(From from, int first) {
        Loaded loaded = {};
#pragma unroll
        for (int i = 0; i < pieces; i++)
            if (const int row = first + piece_row(i); row < from.count)
                loaded.at[i] = *reinterpret_cast<const uint4 *>(from.row(row) + piece_column());
        return loaded;
    }

    __device__ static uint4 &piece_in(bf16 *staging, int piece) {
        return *reinterpret_cast<uint4 *>(staging + piece_row(piece) * pitch + piece_column());
    }

    // `staging` is shared memory for 16 * Tiles rows that no other warp is using.
    __device__ static Operand arrange(const Loaded &loaded, bf16 *staging) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < pieces; i++) piece_in(staging, i) = loaded.at[i];
        __syncwarp();
        const bf16 *mine = staging + lane() % 16 * pitch + lane() / 16 * 8;
        Operand operand;
#pragma unroll
        for (int t = 0; t < Tiles; t++)
#pragma unroll
            for (int k = 0; k < Size / 16; k++)
                load_matrices<false>(operand.at[t][k], mine + t * 16 * pitch + k * 16);
        return operand;
    }

    template <class To>
    __device__ static void store(To to, int first, Sums<Tiles, Size> &sums, bf16 *staging) {
        __syncwarp();
        sums.each([&](float value, int r, int n, int odd) {
            bf16 *pair = staging + sums.row_of(r / 2, r % 2) * pitch + sums.column_of(n, 0);
            if (!odd) *reinterpret_cast<unsigned *>(pair) = pack(value, sums.get(r, n, 1));
        });
        __syncwarp();
#pragma unroll
        for (int i = 0; i < pieces; i++)
            if (const int row = first + piece_row(i); row < to.count)
                *reinterpret_cast<uint4 *>(to.row(row) + piece_column()) = piece_in(staging, i);
    }

    template <int Columns> __device__ static void pin_all(Sums<Tiles, Columns> &sums) {
        sums.each([](float &value, int, int, int) { pin(value); });
    }

    // Waits until `sums` can be used, when `Later` products have been started since theirs.
    template <int Later = 0, int Columns>
    __device__ static void finish(Sums<Tiles, Columns> &sums) {
        if constexpr (together) {
            finish_batches<Later>();
            pin_all(sums);
        }
    }

    // Starts sums += a times b. That has a row in shared memory for each column of a, if it is
    // `Transposed`. If not, it has one for each column of the sums, which must be zeros.
    template <bool Transposed, int Columns, int Steps>
    __device__ static void start_product(Sums<Tiles, Columns> &sums,
                                         const unsigned (&a)[Tiles][Steps][4], const bf16 *b) {
        constexpr int k_stride = Transposed ? 16 * stream_pitch : 16;
        if constexpr (together) {
            pin_all(sums);
            begin_batch();
#pragma unroll
            for (int k = 0; k < Steps; k++)
                start_mma<Transposed>(sums.at[0], a[0][k], b, k * k_stride * sizeof(bf16),
                                      Transposed || k);
            end_batch();
        } else {
            b += Transposed ? lane() % 16 * pitch + lane() / 16 * 8
                            : (lane() % 8 + lane() / 16 * 8) * pitch + lane() / 8 % 2 * 8;
#pragma unroll
            for (int k = 0; k < Steps; k++)
#pragma unroll
                for (int n = 0; n < Columns / 16; n++) {
                    unsigned pair[4];
                    load_matrices<Transposed>(pair, b + k * k_stride +
                                                        n * (Transposed ? 16 : 16 * pitch));
#pragma unroll
                    for (int t = 0; t < Tiles; t++) {
                        mma(sums.at[t][2 * n], a[t][k], pair[0], pair[1]);
                        mma(sums.at[t][2 * n + 1], a[t][k], pair[2], pair[3]);
                    }
                }
        }
    }

    // Starts to add to zeros the dot products of a's rows with `Count` rows in shared memory.
    template <int Count>
    __device__ static void add_dots(Sums<Tiles, Count> &sums, const Operand &a, const bf16 *rows) {
        Operand copy = a;
        // CUDA 13.0's assembler reuses the registers of a wgmma's operand, though the next turn of
        // the loop needs it again. So the wgmma gets a copy that can't be optimised away.
        if constexpr (together) {
            const unsigned zero = unknown_zero();
#pragma unroll
            for (int i = 0; i < Size / 4; i++) pin(copy.at[0][i / 4][i % 4] ^= zero);
        }
        start_product<false>(sums, copy.at, rows);
    }

    // Starts to add `Count` rows in shared memory, by weights that it rounds to bf16. Two tiles of
    // sums side by side are laid out as one operand, so the weights never leave their lanes.
    template <int Count>
    __device__ static void add_rows(Sums<Tiles, Size> &sums, const Sums<Tiles, Count> &weights,
                                    const bf16 *rows) {
        unsigned a[Tiles][Count / 16][4];
#pragma unroll
        for (int t = 0; t < Tiles; t++)
#pragma unroll
            for (int i = 0; i < Count / 4; i++) {
                const float *pair = weights.at[t][i / 2] + i % 2 * 2;
                a[t][i / 4][i % 4] = pack(pair[0], pair[1]);
                if constexpr (together) pin(a[t][i / 4][i % 4]);
            }
        start_product<true>(sums, a, rows);
    }
};
