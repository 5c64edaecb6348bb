// Token and position embeddings.
#include "reduce.cuh"

/* contract
kernel: embedding<Vocabulary, Width, T, Table>(in ids, in tokens, in positions?, out x, rows,
  sequence)
sizes:
  ids: rows
  tokens: Vocabulary, Width
  positions: min(rows, sequence), Width
  x: rows, Width
unaligned: ids
grid: ceil_div(rows, 8)
block: 256
free: grid_x
require: sequence > 0 or positions == 0
*/
template <int Vocabulary, int Width, class T, class Table = f32>
__global__ void __launch_bounds__(256)
    embedding(const int *ids, const Table *tokens, const Table *positions, T *x, int rows,
              int sequence) {
    static_assert(Width > 0 && Width % 8 == 0, "Width must be a multiple of 8");
    require(blockDim.x == 256);
    for (int row = blockIdx.x * 8 + threadIdx.x / 32; row < rows; row += gridDim.x * 8) {
        const int id = ids[row];
        const bool known = id >= 0 && id < Vocabulary;
#pragma unroll 4
        for (int column = threadIdx.x % 32 * 4; column < Width; column += 32 * 4) {
            const Piece<4> piece = {column};
            Values<4> values = piece.load(tokens + i64(known ? id : 0) * Width);
            if (positions) values += piece.load(positions + i64(row % sequence) * Width);
            if (!known) values *= not_a_number();
            piece.store(x + i64(row) * Width, values);
        }
    }
}

// Lists in order the threads for which `chosen` holds, and returns how many they are.
__device__ inline int list_threads(bool chosen, int (&list)[256]) {
    __shared__ int of_warp[8];
    const int count = __syncthreads_count(chosen);
    if (!count) return 0;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const unsigned lanes = __ballot_sync(~0u, chosen);
    if (lane == 0) of_warp[warp] = __popc(lanes);
    __syncthreads();
    int place = __popc(lanes & ((1u << lane) - 1));
    for (int earlier = 0; earlier < warp; earlier++) place += of_warp[earlier];
    if (chosen) list[place] = threadIdx.x;
    __syncthreads();
    return count;
}

// Sums the rows of the token whose first is `row`, one after another.
template <int Width, class T>
__device__ inline void add_rows(const T *dx, const int *ids, f32 *dtoken, int row, int rows) {
    const int id = ids[row];
    __shared__ int list[256];
    for (int first_column = 0; first_column < Width; first_column += 256 * 4) {
        const Piece<4> piece = {first_column + threadIdx.x * 4};
        const bool inside = piece.start < Width;
        Values<4> sum = inside ? piece.load(dtoken) : Values<4>{};
        for (int first = row; first < rows; first += 256) {
            const int mine = first + threadIdx.x;
            const int count = list_threads(mine < rows && ids[mine] == id, list);
            if (!inside) continue;
#pragma unroll 8
            for (int i = 0; i < count; i++) sum += piece.load(dx + i64(first + list[i]) * Width);
        }
        if (inside) piece.store(dtoken, sum);
    }
}

enum { STRIP = 32 * 4, MANY_ROWS = 128 };

// Sums one strip of columns over a token's many rows. The eight warps share the rows out, and then
// the first adds up their sums.
template <int Width, class T>
__device__ inline void add_strip(const T *dx, const int *ids, f32 *dtoken, int id, int rows,
                                 int first_column) {
    __shared__ int list[256];
    __shared__ Values<4> sums[256];
    const Piece<4> piece = {first_column + threadIdx.x % 32 * 4};
    const bool inside = piece.start < Width;
    Values<4> sum = {};
    for (int first = 0; first < rows; first += 256) {
        const int mine = first + threadIdx.x;
        const int count = list_threads(mine < rows && ids[mine] == id, list);
        if (!inside) continue;
#pragma unroll 8
        for (int i = threadIdx.x / 32; i < count; i += 8)
            sum += piece.load(dx + i64(first + list[i]) * Width);
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= 32 || !inside) return;
    sum = piece.load(dtoken);
    for (int warp = 0; warp < 8; warp++) sum += sums[warp * 32 + threadIdx.x];
    piece.store(dtoken, sum);
}

// Each row's block finds which of its token's rows that is. The first sums them all, unless they
// are many, and then the first few take a strip of columns each. Searching the ids, which stay in
// the cache, costs less than sorting them, and unlike atomics it fixes the order of the sum.
template <int Width, class T>
__device__ inline void add_token(const T *dx, const int *ids, f32 *dtoken, int row, int rows) {
    const int id = ids[row];
    int earlier = 0, all = 0;
#pragma unroll 8
    for (int other = threadIdx.x; other < rows; other += 256) {
        earlier += ids[other] == id && other < row;
        all += ids[other] == id;
    }
    // A float counts exactly up to 2^24. Beyond that only whether it is small matters.
    const float place = reduce<Sum, 256>(earlier), count = reduce<Sum, 256>(all);
    if (count >= MANY_ROWS) {
        if (place >= MANY_ROWS) return;
        for (int column = int(place) * STRIP; column < Width; column += MANY_ROWS * STRIP)
            add_strip<Width>(dx, ids, dtoken, id, rows, column);
    } else if (place == 0) {
        add_rows<Width>(dx, ids, dtoken, row, count == 1 ? row + 1 : rows);
    }
}

/* contract
kernel: embedding_backward<Vocabulary, Width, T, Padding>(in dx, in ids, inout dtokens,
  out dpositions?, rows, sequence, accumulate)
sizes:
  dx: rows, Width
  ids: rows
  dtokens: Vocabulary, Width
  dpositions: min(rows, sequence), Width
unaligned: ids
adds: {dpositions: accumulate}
grid: rows
block: 256
free: grid_x
require: sequence > 0 or dpositions == 0
*/
template <int Vocabulary, int Width, class T, int Padding = -1>
__global__ void __launch_bounds__(256)
    embedding_backward(const T *dx, const int *ids, f32 *dtokens, f32 *dpositions, int rows,
                       int sequence, bool accumulate) {
    static_assert(Width > 0 && Width % 8 == 0, "Width must be a multiple of 8");
    static_assert(Padding >= -1 && Padding < Vocabulary, "Padding must be a token's id, or -1");
    require(blockDim.x == 256);
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        const int id = ids[row];
        if (id >= 0 && id < Vocabulary && id != Padding)
            add_token<Width>(dx, ids, dtokens + i64(id) * Width, row, rows);
        if (!dpositions || row >= sequence) continue;
        for (int column = threadIdx.x * 4; column < Width; column += 256 * 4) {
            const Piece<4> piece = {i64(row) * Width + column};
            Values<4> sum = accumulate ? piece.load(dpositions) : Values<4>{};
#pragma unroll 4
            for (int later = 0; row + later < rows; later += sequence)
                sum += piece.load(dx + i64(later) * Width);
            piece.store(dpositions, sum);
        }
    }
}
