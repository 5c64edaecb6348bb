// Rotary position embedding of the queries and keys in bf16[rows, 3, Heads, HeadSize], in place.
#include "values.cuh"

// A block takes a row, whose heads share their angles. The gradient of a turn is the turn back.
template <int Heads, int HeadSize>
__device__ inline void turn(bf16 *qkv, int rows, int sequence, float base, float direction) {
    static_assert(HeadSize > 0 && HeadSize % 16 == 0, "HeadSize must be a multiple of 16");
    constexpr int half = HeadSize / 2;
    constexpr float inverse_pi = 0.3183098861837907f;
    __shared__ __align__(16) float sines[half], cosines[half];
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        __syncthreads();
        for (int i = threadIdx.x; i < half; i += blockDim.x) {
            const float angle = row % sequence * exp2f(-log2f(base) * i / half);
            // sincosf has a table in global memory, which would keep these launches in order.
            sincospif(direction * inverse_pi * angle, &sines[i], &cosines[i]);
        }
        __syncthreads();
        for (int i = threadIdx.x * 8; i < 2 * Heads * half; i += blockDim.x * 8) {
            bf16 *head = qkv + (i64(row) * 3 * Heads + i / half) * HeadSize;
            const Piece<8> piece = {i % half};
            const Values<8> a = piece.load(head), b = piece.load(head + half);
            const Values<8> sine = piece.load(sines), cosine = piece.load(cosines);
            Values<8> first, second;
            for (int j = 0; j < 8; j++) {
                first[j] = a[j] * cosine[j] - b[j] * sine[j];
                second[j] = a[j] * sine[j] + b[j] * cosine[j];
            }
            piece.store(head, first);
            piece.store(head + half, second);
        }
    }
}

/* contract
kernel: rotary<Heads, HeadSize>(inout qkv, rows, sequence, base)
sizes:
  qkv: rows, 3 * Heads * HeadSize
grid: rows
block: 128
free: grid_x, block_x
require: sequence > 0 and base > 0
*/
template <int Heads, int HeadSize>
__global__ void __launch_bounds__(128) rotary(bf16 *qkv, int rows, int sequence, float base) {
    turn<Heads, HeadSize>(qkv, rows, sequence, base, 1);
}

/* contract
kernel: rotary_backward<Heads, HeadSize>(inout dqkv, rows, sequence, base)
sizes:
  dqkv: rows, 3 * Heads * HeadSize
grid: rows
block: 128
free: grid_x, block_x
require: sequence > 0 and base > 0
*/
template <int Heads, int HeadSize>
__global__ void __launch_bounds__(128)
    rotary_backward(bf16 *dqkv, int rows, int sequence, float base) {
    turn<Heads, HeadSize>(dqkv, rows, sequence, base, -1);
}
