# GPT-2, trained with AdamW in bf16 over f32 master weights, on any number of ranks. The dims are
# those of the 124M model; change them with `megaaot build --set`. See docs/guide/gpt2.md.
name: gpt2

dims:
  depth: 12
  heads: 12
  head_size: 64
  vocabulary: 50304
  sequence: 1024
  batch: 8            # on each rank, in each micro-batch
  micro_batches: 1    # launch `accumulate` for all but the last, and then `train`

config:
  weight_decay: 0.01
  max_norm: 1.0       # of all the gradients together; 0 turns clipping off
  fuse_gelu: true

derived:
  rows: batch * sequence
  width: heads * head_size
  tensors: 12 * depth + 4     # of weights
  shares: 128                 # that a sum over rows or elements is split into
  loss_scale: 1.0 / (rows * micro_batches)

kernels:
  embed: {source: megaaot/embedding.cu, entry: "embedding<{vocabulary}, {width}, f32>"}
  embed_backward: {source: megaaot/embedding.cu, entry: "embedding_backward<{vocabulary}, {width}, f32>"}
  norm: {source: megaaot/layer_norm.cu, entry: "layer_norm<{width}, f32>"}
  norm_backward: {source: megaaot/layer_norm.cu, entry: "layer_norm_backward<{width}, f32>"}
  norm_gradients: {source: megaaot/layer_norm.cu, entry: "layer_norm_gradients<{width}>"}
  attend: {source: megaaot/attention.cu, entry: "attention<{heads}, {head_size}, 64>"}
  attend_backward_q: {source: megaaot/attention.cu, entry: "attention_backward_q<{heads}, {head_size}, 64>"}
  attend_backward_kv: {source: megaaot/attention.cu, entry: "attention_backward_kv<{heads}, {head_size}, 64>"}
  gelu: {source: megaaot/gelu.cu}
  gelu_backward: {source: megaaot/gelu.cu, entry: "gelu_backward<{4 * width}>"}
  qkv_bias_backward: {source: megaaot/bias.cu, entry: "bias_backward<{3 * width}>"}
  sum_qkv_bias: {source: megaaot/bias.cu, entry: "sum_partials<{3 * width}>"}
  sum_up_bias: {source: megaaot/bias.cu, entry: "sum_partials<{4 * width}>"}
  entropy: {source: megaaot/cross_entropy.cu, entry: "cross_entropy<{vocabulary}, {vocabulary}>"}
  entropy_backward: {source: megaaot/cross_entropy.cu, entry: "cross_entropy_backward<{vocabulary}, {vocabulary}>"}
  sum_losses: {source: megaaot/cross_entropy.cu}
  sum_squares: {source: megaaot/clip.cu, entry: sum_squares<f32>}
  clip_factor: {source: megaaot/clip.cu}
  count_step: {source: megaaot/adamw.cu}
  adamw: {source: megaaot/adamw.cu, entry: adamw<f32>}
  fill_normal: {source: megaaot/random.cu}

layers:
  # One tensor of weights, with all that training keeps for it.
  weights:
    parameters: height, length, center, deviation
    buffers:
      parameter:
        value: f32[height, length]
      state:
        half: bf16[height, length]
        gradient: f32[height, length]
        mean: f32[height, length]
        variance: f32[height, length]
    routines:
      init(stream):
        - launch: fill_normal(out value, out half, in seed, u32 stream, i64 height * length, f32 center, f32 deviation)
      measure(out sums):
        - launch: sum_squares(in gradient, out sums, i64 height * length)
      update(in clipping):
        - launch: adamw(inout value, out half, in gradient, inout mean, inout variance, in step, in rate,
            in clipping, i64 height * length, f32 0.9, f32 0.999, f32 1e-8, f32 weight_decay)
        - zero: gradient

  # The bias's gradient is left to the kernel that makes dy, which can sum it on the way.
  linear:
    parameters: inputs, outputs
    parts:
      weight: weights(outputs, inputs, 0, 0.02)
      bias: weights(1, outputs, 0, 0)
    routines:
      forward(in x, out y):
        - matmul: y = x @ weight.half^T
          bias: bias.half[0]
      backward(in x, in dy, out dx):
        - matmul: dx = dy @ weight.half
        - matmul: weight.gradient += dy^T @ x

  # Adds a branch to the residual stream, and normalises the sum.
  add_norm:
    parts:
      weight: weights(1, width, 1, 0)
      bias: weights(1, width, 0, 0)
    buffers:
      saved:
        statistics: f32[rows, 2]
      scratch:
        partials: f32[3, shares, width]
    routines:
      forward(in x, in branch, out sum, out y):
        - launch: norm(in x, in branch, out sum, in weight.value, in bias.value, out y, out statistics, i32 rows, f32 1e-5)
      backward(in sum, in dy, out dbranch, inout dbranch_bias):
        - launch: norm_backward(in dy, in sum, in weight.value, in statistics, in dstream, out dstream,
            out dbranch, out partials, i32 rows)
        - launch: norm_gradients(in partials, inout weight.gradient, inout bias.gradient, inout dbranch_bias,
            i32 shares, bool true)

  attention:
    parts:
      qkv: linear(width, 3 * width)
      proj: linear(width, width)
    buffers:
      saved:
        packed: bf16[rows, 3 * width]
        mixed: bf16[rows, width]
        log_sums: f32[batch, heads, sequence]
      scratch:
        dpacked: bf16[rows, 3 * width]
        dmixed: bf16[rows, width]
        deltas: f32[batch, heads, sequence]
        partials: f32[shares, 3 * width]
    routines:
      forward(in x, out y):
        - run: qkv.forward(in x, out packed)
        - launch: attend(in packed, out mixed, out log_sums, i32 sequence)
        - run: proj.forward(in mixed, out y)
      backward(in x, in dy, out dx):
        - run: proj.backward(in mixed, in dy, out dmixed)
        - launch: attend_backward_q(in dmixed, in packed, in mixed, in log_sums, out deltas, out dpacked, i32 sequence)
        - launch: attend_backward_kv(in dmixed, in packed, in log_sums, in deltas, inout dpacked, i32 sequence)
        - launch: qkv_bias_backward(in dpacked, out partials, i32 rows)
        - launch: sum_qkv_bias(in partials, inout qkv.bias.gradient, i32 shares, bool true)
        - run: qkv.backward(in x, in dpacked, out dx)

  mlp:
    parts:
      up: linear(width, 4 * width)
      down: linear(4 * width, width)
    buffers:
      saved:
        raised: bf16[rows, 4 * width]
        hidden: bf16[rows, 4 * width]
      scratch:
        dhidden: bf16[rows, 4 * width]
        partials: f32[shares, 4 * width]
    routines:
      forward(in x, out y):
        - if: fuse_gelu
          matmul: hidden = x @ up.weight.half^T
          bias: up.bias.half[0]
          activation: gelu
          pre_activation: raised
        - if: not fuse_gelu
          steps:
            - run: up.forward(in x, out raised)
            - launch: gelu(in raised, out hidden, i64 rows * 4 * width)
        - run: down.forward(in hidden, out y)
      backward(in x, in dy, out dx):
        - run: down.backward(in hidden, in dy, out dhidden)
        - launch: gelu_backward(in dhidden, in raised, out dhidden, out partials, i32 rows)
        - launch: sum_up_bias(in partials, inout up.bias.gradient, i32 shares, bool true)
        - run: up.backward(in x, in dhidden, out dx)

  # From stream[i] and normed[i] to those of i + 1. A norm is fused with the add before it, so a
  # block ends with the norm that starts the next one, or for the last block, the final norm.
  block:
    parts:
      attention: attention
      middle_norm: add_norm
      mlp: mlp
      end_norm: add_norm
    buffers:
      saved:
        middle: f32[rows, width]
        middle_normed: bf16[rows, width]
      scratch:
        branch: bf16[rows, width]
    routines:
      forward(i):
        - run: attention.forward(in normed[i], out branch)
        - run: middle_norm.forward(in stream[i], in branch, out middle, out middle_normed)
        - run: mlp.forward(in middle_normed, out branch)
        - run: end_norm.forward(in middle, in branch, out stream[i + 1], out normed[i + 1])
      backward(i):
        - run: end_norm.backward(in stream[i + 1], in dnormed, out branch, inout mlp.down.bias.gradient)
        - run: mlp.backward(in middle_normed, in branch, out dnormed)
        - run: middle_norm.backward(in middle, in dnormed, out branch, inout attention.proj.bias.gradient)
        - run: attention.backward(in normed[i], in branch, out dnormed)

parts:
  tokens: weights(vocabulary, width, 0, 0.02)     # also the head
  positions: weights(sequence, width, 0, 0.02)
  first_norm: add_norm
  blocks: block[depth]

buffers:
  input:
    ids: i32[batch, sequence]
    targets: i32[batch, sequence]
    rate: f32[]
  state:
    seed: u64[]
    step: i32[]
    loss_so_far: f32[]
  output:
    loss: f32[]
    gradient_norm: f32[]
  scratch:
    stream: f32[depth + 1, rows, width]
    normed: bf16[depth + 1, rows, width]
    logits: bf16[rows, vocabulary]
    losses: f32[rows]
    dstream: f32[rows, width]
    dnormed: bf16[rows, width]
    squares: f32[tensors, shares]
    factor: f32[]

gradients:
  model:
    tensors: weights.gradient

routines:
  forward:
    - launch: embed(in ids, in tokens.value, in positions.value, out stream[0], i32 rows, i32 sequence)
    - run: first_norm.forward(in stream[0], null, null, out normed[0])
    - repeat: depth
      as: i
      steps:
        - run: blocks[i].forward(i)
    - matmul: logits = normed[depth] @ tokens.half^T
  backward:
    - launch: entropy_backward(inout logits, in targets, out losses, f32 loss_scale)
    - launch: sum_losses(in losses, inout loss_so_far, i32 rows, f32 loss_scale, bool true)
    - matmul: tokens.gradient += logits^T @ normed[depth]
    # Overwriting its operand makes this wait for the product above, so that the rest of the
    # backward can have the logits' memory.
    - matmul: normed[depth] = logits @ tokens.half
    - copy: in normed[depth], out dnormed
    - zero: dstream
    - repeat: depth
      as: i
      backwards: true
      steps:
        - run: blocks[i].backward(i)
    - run: first_norm.backward(in stream[0], in dnormed, null, null)
    - launch: embed_backward(in dstream, in ids, inout tokens.gradient, inout positions.gradient,
        i32 rows, i32 sequence, bool true)

graphs:
  init:
    - each: init(n)
      as: n
  train:
    - run: forward
    - run: backward
    - sync: model
      no_sync: accumulate
    - all_reduce: in loss_so_far, out loss
      reduction: average
    - zero: loss_so_far
    - launch: count_step(inout step)
      grid: 1           # as for any kernel; a built-in one can also do without
      block: 1
    - if: max_norm <= 0
      each: update(null)
    - if: max_norm > 0
      steps:
        - each: measure(out squares[n])
          as: n
        - launch: clip_factor(in squares, out gradient_norm, out factor, i32 tensors * shares, f32 max_norm)
        - each: update(in factor)
  eval:
    - run: forward
    - launch: entropy(in logits, in targets, out losses)
    - launch: sum_losses(in losses, out loss, i32 rows, f32 1.0 / rows, bool false)
    - all_reduce: inout loss
      reduction: average
