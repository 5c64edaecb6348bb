// Matrices of bf16 on their way from memory, through shared memory, to the tensor cores and back.
//
// A block has four warps. Each keeps `Tiles` tiles of 16 rows in registers, and multiplies them by
// rows that stream through shared memory. All these rows have `Size` elements.
#pragma once
#include "values.cuh"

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
        to += row * pitch + piece_column();
#pragma unroll
        for (int i = 0; i < Count; i += at_once) {
            const bool exists = first + row + i < from.count;
            start_copy<16>(to + i * pitch, exists ? From{source}.row(i) : from.first, exists);
        }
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

    // sums += a times the transpose of `Count` rows in shared memory.
    template <int Count>
    __device__ static void add_dots(Sums<Tiles, Count> &sums, const Operand &a, const bf16 *rows) {
        const bf16 *mine = rows + (lane() % 8 + lane() / 16 * 8) * pitch + lane() / 8 % 2 * 8;
#pragma unroll
        for (int k = 0; k < Size / 16; k++)
#pragma unroll
            for (int n = 0; n < Count / 16; n++) {
                unsigned b[4];
                load_matrices<false>(b, mine + n * 16 * pitch + k * 16);
#pragma unroll
                for (int t = 0; t < Tiles; t++) {
                    mma(sums.at[t][2 * n], a.at[t][k], b[0], b[1]);
                    mma(sums.at[t][2 * n + 1], a.at[t][k], b[2], b[3]);
                }
            }
    }

    // sums += weights, rounded to bf16, times `Count` rows in shared memory. Two tiles of sums side
    // by side are laid out as one operand, so the weights never leave their registers.
    template <int Count>
    __device__ static void add_rows(Sums<Tiles, Size> &sums, const Sums<Tiles, Count> &weights,
                                    const bf16 *rows) {
        const bf16 *mine = rows + lane() % 16 * pitch + lane() / 16 * 8;
#pragma unroll
        for (int k = 0; k < Count / 16; k++) {
            unsigned a[Tiles][4];
#pragma unroll
            for (int t = 0; t < Tiles; t++)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float *pair = weights.at[t][2 * k + i / 2] + i % 2 * 2;
                    a[t][i] = pack(pair[0], pair[1]);
                }
#pragma unroll
            for (int n = 0; n < Size / 16; n++) {
                unsigned b[4];
                load_matrices<true>(b, mine + k * 16 * pitch + n * 16);
#pragma unroll
                for (int t = 0; t < Tiles; t++) {
                    mma(sums.at[t][2 * n], a[t], b[0], b[1]);
                    mma(sums.at[t][2 * n + 1], a[t], b[2], b[3]);
                }
            }
        }
    }
};
