# What the other manifests leave out: layers, routines, matmuls and a schedule.
name: layers
dims: {depth: 2, batch: 8, width: 16}
config: {fused: true, rate: 1e-4}
derived:
  rows: batch * 2
layers:
  linear:
    parameters: inputs, outputs
    buffers:
      parameter:
        w: bf16[outputs, inputs]
        b: bf16[outputs]
      state:
        dw: f32[outputs, inputs]
    routines:
      forward(in x, out y):
        - matmul: y = x @ w^T
          bias: b
      backward(in x, in dy, out dx):
        - matmul: dx = dy @ w
        - matmul: dw += dy^T @ x
          scale: rate
      clear(n):
        - if: n >= 0
          zero: dw
  block:
    parts:
      up: linear(width, 2 * width)
      down: linear(2 * width, width)
    buffers:
      saved:
        raised: bf16[rows, 2 * width]
        hidden: bf16[rows, 2 * width]
      scratch:
        dhidden: bf16[rows, 2 * width]
    routines:
      forward(i):
        - if: fused
          matmul: hidden = stream[i] @ up.w^T
          activation: gelu
          pre_activation: raised
        - run: down.forward(in hidden, out stream[i + 1])
      backward(i):
        - matmul: dhidden = stream[i + 1] @ down.w
          activation: gelu_backward
          pre_activation: raised
          bias_gradient: up.b
        - run: up.backward(in stream[i], in dhidden, out stream[i + 1])
parts:
  blocks: block[depth]
buffers:
  state:
    stream: bf16[depth + 1, rows, width]
    scores: f32[3, rows, rows]
gradients:
  model: {tensors: linear.dw, bucket_bytes: 2048, close: after_cap}
routines:
  forward:
    - repeat: depth
      as: i
      steps:
        - run: blocks[i].forward(i)
graphs:
  eval:
    - run: forward
    - matmul: scores[:2] = stream[:2] @ stream[1:3]^T
      add: scores[:2]
  train:
    - run: forward
    - repeat: depth
      as: i
      backwards: true
      steps:
        - run: blocks[i].backward(i)
    - sync: model
      no_sync: accumulate
    - each: clear(n)
      as: n
schedule:
  memory_budget: 0.5
  reorder_collectives: true
  group_collectives: true
  sink_past_collectives: true
  recheck: true
  ranks: 16
