// Causal attention within a sliding window, within packed documents, or both.
//
// Either mask leaves each query one run of keys, and each key one run of queries. One launch finds
// those runs for all the layers, and attention skips whatever lies outside them.
#include "attention.cuh"

/* contract
kernel: attention_reaches(in offsets?, out reaches, rows, sequence, count, window)
sizes:
  offsets: count
  reaches: rows, 2
unaligned: offsets
grid: ceil_div(rows, 128)
block: 128
free: grid_x, block_x
require: [sequence > 0, rows % sequence == 0, window >= 0, offsets > 0 or count == 0]
*/
// Every row looks at every offset, so they need no order, and none can be invalid.
__global__ void __launch_bounds__(128)
    attention_reaches(const int *offsets, Reach *reaches, int rows, int sequence, int count,
                      int window) {
    const int longest = window ? min(window, sequence) : sequence;
    for (int row = blockIdx.x * blockDim.x + threadIdx.x; row < rows;
         row += gridDim.x * blockDim.x) {
        const int origin = row / sequence * sequence;
        int first = max(origin, row - longest + 1);
        int end = row + min(origin + sequence - row, longest);
#pragma unroll 8
        for (int i = 0; i < count; i++) {
            const int offset = offsets[i];
            if (offset <= row)
                first = max(first, offset);
            else
                end = min(end, offset);
        }
        reaches[row] = {first - origin, end - origin};
    }
}

/* contract
kernel: masked_attention<Heads, HeadSize, Rows, KeyHeads>(in qkv, in reaches, out y, out log_sums,
  sequence)
sizes:
  qkv: grid_x / Heads, sequence, (Heads + 2 * KeyHeads) * HeadSize
  y: grid_x / Heads, sequence, Heads * HeadSize
  log_sums: grid_x / Heads, Heads, sequence
  reaches: grid_x / Heads, sequence, 2
whole: reaches, qkv, y, log_sums
unaligned: log_sums
grid: max(qkv / ((Heads + 2 * KeyHeads) * HeadSize * max(sequence, 1)), 1) * Heads,
  ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % Heads == 0]
*/
template <int Heads, int HeadSize, int Rows, int KeyHeads = Heads>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows, KeyHeads>::crowded ? 2 : 4))
    masked_attention(const bf16 *qkv, const Reach *reaches, bf16 *y, f32 *log_sums, int sequence) {
    Head<Heads, HeadSize, Rows, KeyHeads, true>(sequence, true, reaches).forward(qkv, y, log_sums);
}

/* contract
kernel: masked_attention_backward_q<Heads, HeadSize, Rows, KeyHeads>(in dy, in qkv, in reaches,
  in y, in log_sums, out deltas, out dqkv, sequence)
sizes:
  qkv, dqkv: grid_x / Heads, sequence, (Heads + 2 * KeyHeads) * HeadSize
  dy, y: grid_x / Heads, sequence, Heads * HeadSize
  log_sums, deltas: grid_x / Heads, Heads, sequence
  reaches: grid_x / Heads, sequence, 2
whole: reaches, qkv, dqkv, dy, y, log_sums, deltas
unaligned: log_sums, deltas
grid: max(qkv / ((Heads + 2 * KeyHeads) * HeadSize * max(sequence, 1)), 1) * Heads,
  ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % Heads == 0]
*/
template <int Heads, int HeadSize, int Rows, int KeyHeads = Heads>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows, KeyHeads>::crowded ? 2 : 3))
    masked_attention_backward_q(const bf16 *dy, const bf16 *qkv, const Reach *reaches,
                                const bf16 *y, const f32 *log_sums, f32 *deltas, bf16 *dqkv,
                                int sequence) {
    Head<Heads, HeadSize, Rows, KeyHeads, true>(sequence, true, reaches)
        .backward_q(dy, qkv, y, log_sums, deltas, dqkv);
}

/* contract
kernel: masked_attention_backward_kv<Heads, HeadSize, Rows, KeyHeads>(in dy, in qkv, in reaches,
  in log_sums, in deltas, inout dqkv, sequence)
sizes:
  qkv, dqkv: grid_x / KeyHeads, sequence, (Heads + 2 * KeyHeads) * HeadSize
  dy: grid_x / KeyHeads, sequence, Heads * HeadSize
  log_sums, deltas: grid_x / KeyHeads, Heads, sequence
  reaches: grid_x / KeyHeads, sequence, 2
whole: reaches, qkv, dqkv, dy, log_sums, deltas
unaligned: log_sums, deltas
grid: max(qkv / ((Heads + 2 * KeyHeads) * HeadSize * max(sequence, 1)), 1) * KeyHeads,
  ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % KeyHeads == 0]
*/
template <int Heads, int HeadSize, int Rows, int KeyHeads = Heads>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows, KeyHeads>::crowded ? 2 : 3))
    masked_attention_backward_kv(const bf16 *dy, const bf16 *qkv, const Reach *reaches,
                                 const f32 *log_sums, const f32 *deltas, bf16 *dqkv, int sequence) {
    Head<Heads, HeadSize, Rows, KeyHeads, true>(sequence, false, reaches)
        .backward_kv(dy, qkv, log_sums, deltas, dqkv);
}
