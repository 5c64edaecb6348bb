# Llama, trained with AdamW in bf16 over f32 master weights. On several ranks, each keeps and updates
# only its share of those. The values are Llama 3.2 1B's; change them with `megaaot build --set`. See
# docs/guide/llama.md.
name: llama

dims:
  depth: 16
  heads: 32
  key_heads: 8
  head_size: 64
  hidden: 8192
  vocabulary: 128256
  sequence: 2048
  batch: 2            # on each rank, in each micro-batch
  micro_batches: 1    # launch `accumulate` for all but the last, and then `train`
  chunk: 2048         # how many rows' logits exist at once
  world_size: 1

config:
  rope_base: 500000.0
  rope_stretch: 32    # Llama 3's factor for a longer context; 1 is none
  epsilon: 1e-5       # of the norms
  pad_token: -1       # whose embedding learns only as a row of the head; -1 is none
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.1   # of all but the norms
  max_norm: 1.0       # of all the gradients together; 0 turns clipping off

derived:
  rows: batch * sequence
  width: heads * head_size
  packed_width: (heads + 2 * key_heads) * head_size
  # A block's matrices lie one below the other, so that one launch updates them all. The rows of the
  # queries, keys and values come first, and these say where the rest begin.
  proj: packed_width
  up: proj + width            # the gates, and then the values
  down: up + 2 * hidden       # transposed, so that it has the others' width
  norms: 2 * depth + 1
  shares: 128                 # that a sum over rows is split into
  square_shares: 1024         # and a sum over a tensor
  loss_scale: 1.0 / (rows * micro_batches)

kernels:
  embed: {source: megaaot/embedding.cu, entry: "embedding<{vocabulary}, {width}, f32, bf16>"}
  embed_backward: {source: megaaot/embedding.cu, entry: "embedding_backward<{vocabulary}, {width}, f32, {pad_token}>"}
  norm: {source: megaaot/rms_norm.cu, entry: "rms_norm<{width}, f32>"}
  norm_backward: {source: megaaot/rms_norm.cu, entry: "rms_norm_backward<{width}, f32>"}
  norm_gradients: {source: megaaot/rms_norm.cu, entry: "rms_norm_gradients<{width}>"}
  rotate:
    source: megaaot/rotary.cu
    entry: rotary<{heads}, {head_size}, {key_heads}, {rope_stretch}>
  rotate_backward:
    source: megaaot/rotary.cu
    entry: rotary_backward<{heads}, {head_size}, {key_heads}, {rope_stretch}>
  attention_reaches: {source: megaaot/masked_attention.cu}
  attend:
    source: megaaot/masked_attention.cu
    entry: masked_attention<{heads}, {head_size}, 64, {key_heads}>
  attend_backward_q:
    source: megaaot/masked_attention.cu
    entry: masked_attention_backward_q<{heads}, {head_size}, 64, {key_heads}>
  attend_backward_kv:
    source: megaaot/masked_attention.cu
    entry: masked_attention_backward_kv<{heads}, {head_size}, 64, {key_heads}>
  swiglu: {source: megaaot/swiglu.cu, entry: "swiglu<{hidden}>"}
  swiglu_backward: {source: megaaot/swiglu.cu, entry: "swiglu_backward<{hidden}>"}
  entropy: {source: megaaot/cross_entropy.cu, entry: "cross_entropy<{vocabulary}, {vocabulary}>"}
  entropy_backward: {source: megaaot/cross_entropy.cu, entry: "cross_entropy_backward<{vocabulary}, {vocabulary}>"}
  sum_losses: {source: megaaot/cross_entropy.cu}
  sum_squares: {source: megaaot/clip.cu, entry: sum_squares<f32>}
  clip_factor: {source: megaaot/clip.cu}
  count_step: {source: megaaot/adamw.cu}
  adamw: {source: megaaot/adamw.cu, entry: adamw<f32>}
  fill_normal: {source: megaaot/random.cu}

layers:
  # Rows of weights. Every rank has all of `half` and `gradient`, and `own` elements of the rest.
  matrix:
    parameters: height, own
    buffers:
      parameter:
        value: f32[own]
      state:
        half: bf16[height, width]
        gradient: f32[height, width]
        mean: f32[own]
        variance: f32[own]
      saved:
        own_gradient: f32[own]
      scratch:
        own_half: bf16[own]
    routines:
      init(stream):
        - launch: fill_normal(out gradient, out half, in seed, u32 stream, i64 height * width, f32 0, f32 0.02)
        # All ranks have drawn the same numbers, so this only hands each its share.
        - reduce_scatter: in gradient, out value
          reduction: max
        - zero: gradient
      share:
        - if: world_size > 1
          reduce_scatter: in gradient, out own_gradient
          reduction: average
      measure(out sums):
        - if: world_size == 1
          launch: sum_squares(in gradient, out sums, i64 own)
        - if: world_size > 1
          launch: sum_squares(in own_gradient, out sums, i64 own)
      update(in clipping):
        - if: world_size == 1
          launch: adamw(inout value, out half, in gradient, inout mean, inout variance, in step, in rate,
            in clipping, i64 own, f32 beta1, f32 beta2, f32 1e-8, f32 weight_decay)
        - if: world_size > 1
          steps:
            - launch: adamw(inout value, out own_half, in own_gradient, inout mean, inout variance, in step, in rate,
                in clipping, i64 own, f32 beta1, f32 beta2, f32 1e-8, f32 weight_decay)
            - all_gather: in own_half, out half
        - zero: gradient

  # Adds a branch to the residual stream, and normalises the sum with the weights in gains[n].
  add_norm:
    buffers:
      saved:
        statistics: f32[rows, 2]
      scratch:
        partials: f32[3, shares, width]
    routines:
      forward(n, in x, in branch, out sum, out y):
        - launch: norm(in x, in branch, out sum, in gains[n], out y, out statistics, i32 rows, f32 epsilon)
      backward(n, in sum, out dbranch):
        - launch: norm_backward(in dnormed, in sum, in gains[n], in statistics, in dstream, out dstream,
            out dbranch, out partials, i32 rows)
        - launch: norm_gradients(in partials, inout dgains[n], null, i32 shares, bool true)

  # From stream[i] and normed[i] to those of i + 1. A norm is fused with the add before it, so a
  # block ends with the norm that starts the next one, or for the last block, the final norm.
  block:
    parts:
      w: matrix(down + hidden, (down + hidden) * width / world_size)
      middle_norm: add_norm
      end_norm: add_norm
    buffers:
      saved:
        packed: bf16[rows, packed_width]
        mixed: bf16[rows, width]
        log_sums: f32[batch, heads, sequence]
        middle: f32[rows, width]
        middle_normed: bf16[rows, width]
        raised: bf16[rows, 2 * hidden]
        gated: bf16[rows, hidden]
      scratch:
        branch: bf16[rows, width]
        dgated: bf16[rows, hidden]
        dmixed: bf16[rows, width]
        dpacked: bf16[rows, packed_width]
        deltas: f32[batch, heads, sequence]
    routines:
      forward(i):
        - matmul: packed = normed[i] @ w.half[:proj]^T
        - launch: rotate(inout packed, i32 rows, i32 sequence, f32 rope_base)
        - launch: attend(in packed, in reaches, out mixed, out log_sums, i32 sequence)
        - matmul: branch = mixed @ w.half[proj:up]^T
        - run: middle_norm.forward(2 * i + 1, in stream[i], in branch, out middle, out middle_normed)
        - matmul: raised = middle_normed @ w.half[up:down]^T
        - launch: swiglu(in raised, out gated, i32 rows)
        - matmul: branch = gated @ w.half[down:]
        - run: end_norm.forward(2 * i + 2, in middle, in branch, out stream[i + 1], out normed[i + 1])
      backward(i):
        - run: end_norm.backward(2 * i + 2, in stream[i + 1], out branch)
        - matmul: w.gradient[down:] += gated^T @ branch
        - matmul: dgated = branch @ w.half[down:]^T
        - launch: swiglu_backward(in dgated, in raised, out raised, i32 rows)
        - matmul: w.gradient[up:down] += raised^T @ middle_normed
        - matmul: dnormed = raised @ w.half[up:down]
        - run: middle_norm.backward(2 * i + 1, in middle, out branch)
        - matmul: w.gradient[proj:up] += branch^T @ mixed
        - matmul: dmixed = branch @ w.half[proj:up]
        - launch: attend_backward_q(in dmixed, in packed, in reaches, in mixed, in log_sums, out deltas, out dpacked,
            i32 sequence)
        - launch: attend_backward_kv(in dmixed, in packed, in reaches, in log_sums, in deltas, inout dpacked,
            i32 sequence)
        - launch: rotate_backward(inout dpacked, i32 rows, i32 sequence, f32 rope_base)
        - matmul: w.gradient[:proj] += dpacked^T @ normed[i]
        - matmul: dnormed = dpacked @ w.half[:proj]

parts:
  tokens: matrix(vocabulary, vocabulary * width / world_size)     # also the head
  first_norm: add_norm
  blocks: block[depth]

buffers:
  input:
    ids: i32[batch, sequence]
    targets: i32[rows]
    rate: f32[]
  parameter:
    gains: f32[norms, width]      # small, so every rank has them whole
  state:
    dgains: f32[norms, width]
    gains_mean: f32[norms, width]
    gains_variance: f32[norms, width]
    offsets: i32[rows]      # where documents begin in `ids`, in any order; the zeros mark none
    seed: u64[]
    step: i32[]
    loss_so_far: f32[]
  output:
    loss: f32[]
    gradient_norm: f32[]
  scratch:
    reaches: i32[rows, 2]
    stream: f32[depth + 1, rows, width]
    normed: bf16[depth + 1, rows, width]
    logits: bf16[min(chunk, rows), vocabulary]
    losses: f32[rows]
    dstream: f32[rows, width]
    dnormed: bf16[rows, width]
    squares: f32[depth + 2, square_shares]
    factor: f32[]

routines:
  forward:
    - launch: attention_reaches(in offsets, out reaches, i32 rows, i32 sequence, i32 rows, i32 0)
    - launch: embed(in ids, in tokens.half, null, out stream[0], i32 rows, i32 sequence)
    - run: first_norm.forward(0, in stream[0], null, null, out normed[0])
    - repeat: depth
      as: i
      steps:
        - run: blocks[i].forward(i)
  # The losses of the rows from `first` to `end`, and with `learns` of 1, the head's backward.
  head(first, end, learns):
    - matmul: logits[:end - first] = normed[depth, first:end] @ tokens.half^T
    - if: learns == 0
      launch: entropy(in logits[:end - first], in targets[first:end], out losses[first:end])
    - if: learns == 1
      steps:
        - launch: entropy_backward(inout logits[:end - first], in targets[first:end], out losses[first:end],
            f32 loss_scale)
        - matmul: tokens.gradient += logits[:end - first]^T @ normed[depth, first:end]
        - matmul: dnormed[first:end] = logits[:end - first] @ tokens.half
  score(learns):
    - run: forward
    - repeat: ceil_div(rows, chunk)
      as: c
      steps:
        - run: head(c * chunk, min((c + 1) * chunk, rows), learns)
  learn:
    - run: score(1)
    - launch: sum_losses(in losses, inout loss_so_far, i32 rows, f32 loss_scale, bool true)
    - zero: dstream
    - repeat: depth
      as: i
      backwards: true
      steps:
        - run: blocks[i].backward(i)
    - run: first_norm.backward(0, in stream[0], null)
    - launch: embed_backward(in dstream, in ids, inout tokens.gradient, null, i32 rows, i32 sequence, bool true)
  update(in clipping):
    - each: update(in clipping)
    - launch: adamw(inout gains, null, in dgains, inout gains_mean, inout gains_variance, in step, in rate,
        in clipping, i64 norms * width, f32 beta1, f32 beta2, f32 1e-8, f32 0)
    - zero: dgains

graphs:
  init:
    - each: init(n)
      as: n
    - launch: fill_normal(out gains, null, in seed, u32 0, i64 norms * width, f32 1, f32 0)
  accumulate:
    - run: learn
  train:
    - run: learn
    # In the order in which the backward finishes them.
    - repeat: depth
      as: i
      backwards: true
      steps:
        - run: blocks[i].w.share
    - run: tokens.share
    - all_reduce: inout dgains
      reduction: average
    - all_reduce: in loss_so_far, out loss
      reduction: average
    - zero: loss_so_far
    - launch: count_step(inout step)
    - if: max_norm <= 0
      run: update(null)
    - if: max_norm > 0
      steps:
        - each: measure(out squares[n])
          as: n
        - all_reduce: inout squares[:depth + 1]
        - launch: sum_squares(in dgains, out squares[depth + 1], i64 norms * width)
        - launch: clip_factor(in squares, out gradient_norm, out factor, i32 (depth + 2) * square_shares, f32 max_norm)
        - run: update(in factor)
  eval:
    - run: score(0)
    - launch: sum_losses(in losses, out loss, i32 rows, f32 1.0 / rows, bool false)
    - all_reduce: inout loss
      reduction: average
