// Causal attention: each query meets every key up to its own position.
#include "attention.cuh"

/* contract
kernel: attention<Heads, HeadSize, Rows, KeyHeads>(in qkv, out y, out log_sums, sequence)
sizes:
  qkv: grid_x / Heads, sequence, (Heads + 2 * KeyHeads) * HeadSize
  y: grid_x / Heads, sequence, Heads * HeadSize
  log_sums: grid_x / Heads, Heads, sequence
whole: qkv, y, log_sums
unaligned: log_sums
grid: max(qkv / ((Heads + 2 * KeyHeads) * HeadSize * max(sequence, 1)), 1) * Heads,
  ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % Heads == 0]
*/
template <int Heads, int HeadSize, int Rows, int KeyHeads = Heads>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows, KeyHeads>::crowded ? 2 : 4))
    attention(const bf16 *qkv, bf16 *y, f32 *log_sums, int sequence) {
    Head<Heads, HeadSize, Rows, KeyHeads>(sequence, true).forward(qkv, y, log_sums);
}

/* contract
kernel: attention_backward_q<Heads, HeadSize, Rows, KeyHeads>(in dy, in qkv, in y, in log_sums,
  out deltas, out dqkv, sequence)
sizes:
  qkv, dqkv: grid_x / Heads, sequence, (Heads + 2 * KeyHeads) * HeadSize
  dy, y: grid_x / Heads, sequence, Heads * HeadSize
  log_sums, deltas: grid_x / Heads, Heads, sequence
whole: qkv, dqkv, dy, y, log_sums, deltas
unaligned: log_sums, deltas
grid: max(qkv / ((Heads + 2 * KeyHeads) * HeadSize * max(sequence, 1)), 1) * Heads,
  ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % Heads == 0]
*/
template <int Heads, int HeadSize, int Rows, int KeyHeads = Heads>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows, KeyHeads>::crowded ? 2 : 3))
    attention_backward_q(const bf16 *dy, const bf16 *qkv, const bf16 *y, const f32 *log_sums,
                         f32 *deltas, bf16 *dqkv, int sequence) {
    Head<Heads, HeadSize, Rows, KeyHeads>(sequence, true)
        .backward_q(dy, qkv, y, log_sums, deltas, dqkv);
}

/* contract
kernel: attention_backward_kv<Heads, HeadSize, Rows, KeyHeads>(in dy, in qkv, in log_sums,
  in deltas, inout dqkv, sequence)
sizes:
  qkv, dqkv: grid_x / KeyHeads, sequence, (Heads + 2 * KeyHeads) * HeadSize
  dy: grid_x / KeyHeads, sequence, Heads * HeadSize
  log_sums, deltas: grid_x / KeyHeads, Heads, sequence
whole: qkv, dqkv, dy, log_sums, deltas
unaligned: log_sums, deltas
grid: max(qkv / ((Heads + 2 * KeyHeads) * HeadSize * max(sequence, 1)), 1) * KeyHeads,
  ceil_div(sequence, Rows)
block: 128
free: grid_x
require: [sequence > 0, grid_x % KeyHeads == 0]
*/
template <int Heads, int HeadSize, int Rows, int KeyHeads = Heads>
__global__ void __launch_bounds__(128, (Head<Heads, HeadSize, Rows, KeyHeads>::crowded ? 2 : 3))
    attention_backward_kv(const bf16 *dy, const bf16 *qkv, const f32 *log_sums, const f32 *deltas,
                          bf16 *dqkv, int sequence) {
    Head<Heads, HeadSize, Rows, KeyHeads>(sequence, false)
        .backward_kv(dy, qkv, log_sums, deltas, dqkv);
}
