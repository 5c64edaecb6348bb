// Rotary position embedding of the queries and keys in attention's qkv, in place.
#include "values.cuh"

// Llama 3's way to a longer context. Turns that take over `Long` positions become `Stretch` times
// slower, those that take under `Short` stay as they are, and those between are blended.
template <int Stretch, int Short, int Long> __device__ inline float stretched(float frequency) {
    static_assert(Stretch > 0 && 0 < Short && Short < Long,
                  "Stretch must be positive, and Short less than Long");
    if (Stretch == 1) return frequency;
    const float turns = frequency * 0.15915494309189535f;
    const float kept = (turns - 1.0f / Long) / (1.0f / Short - 1.0f / Long);
    return frequency * (1 + (Stretch - 1) * fminf(fmaxf(kept, 0), 1)) / Stretch;
}

// A block takes a row, whose heads share their angles. The gradient of a turn is the turn back.
template <int Heads, int HeadSize, int KeyHeads, int Stretch, int Short, int Long>
__device__ inline void turn(bf16 *qkv, int rows, int sequence, float base, float direction) {
    static_assert(HeadSize > 0 && HeadSize % 16 == 0, "HeadSize must be a multiple of 16");
    constexpr int half = HeadSize / 2;
    constexpr float inverse_pi = 0.3183098861837907f;
    __shared__ __align__(16) float sines[half], cosines[half];
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        __syncthreads();
        for (int i = threadIdx.x; i < half; i += blockDim.x) {
            const float frequency = exp2f(-log2f(base) * i / half);
            const float angle = row % sequence * stretched<Stretch, Short, Long>(frequency);
            // sincosf has a table in global memory, which would keep these launches in order.
            sincospif(direction * inverse_pi * angle, &sines[i], &cosines[i]);
        }
        __syncthreads();
        for (int i = threadIdx.x * 8; i < (Heads + KeyHeads) * half; i += blockDim.x * 8) {
            bf16 *head = qkv + (i64(row) * (Heads + 2 * KeyHeads) + i / half) * HeadSize;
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
kernel: rotary<Heads, HeadSize, KeyHeads, Stretch, Short, Long>(inout qkv, rows, sequence, base)
sizes:
  qkv: rows, (Heads + 2 * KeyHeads) * HeadSize
grid: rows
block: 128
free: grid_x, block_x
require: sequence > 0 and base > 0
*/
template <int Heads, int HeadSize, int KeyHeads = Heads, int Stretch = 1, int Short = 2048,
          int Long = 8192>
__global__ void __launch_bounds__(128) rotary(bf16 *qkv, int rows, int sequence, float base) {
    turn<Heads, HeadSize, KeyHeads, Stretch, Short, Long>(qkv, rows, sequence, base, 1);
}

/* contract
kernel: rotary_backward<Heads, HeadSize, KeyHeads, Stretch, Short, Long>(inout dqkv, rows,
  sequence, base)
sizes:
  dqkv: rows, (Heads + 2 * KeyHeads) * HeadSize
grid: rows
block: 128
free: grid_x, block_x
require: sequence > 0 and base > 0
*/
template <int Heads, int HeadSize, int KeyHeads = Heads, int Stretch = 1, int Short = 2048,
          int Long = 8192>
__global__ void __launch_bounds__(128)
    rotary_backward(bf16 *dqkv, int rows, int sequence, float base) {
    turn<Heads, HeadSize, KeyHeads, Stretch, Short, Long>(dqkv, rows, sequence, base, -1);
}
