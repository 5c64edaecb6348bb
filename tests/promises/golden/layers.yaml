# What the golden bundle `layers` was built from: every kind of node, and blocks.
name: layers
dims: {depth: 2, width: 16}
config: {factor: 0.5, note: golden}
kernels:
  scale: {source: layers.cu}
layers:
  linear:
    buffers:
      parameter:
        w: f32[width, width]
      state:
        dw: f32[width, width]
      scratch:
        y: f32[width, width]
    routines:
      step(in x):
        - matmul: y = x @ w^T
        - launch: scale(in y, inout dw, f32 factor, i32 width * width)
          grid: 1
          block: 256
parts:
  blocks: linear[depth]
buffers:
  input:
    x: f32[width, width]
  output:
    echo: f32[width, width]
    kept: f32[width, width]
    loss: f32[]
gradients:
  model: {tensors: linear.dw}
graphs:
  step:
    - zero: loss
    - copy: in x, out kept
    - repeat: depth
      as: i
      steps:
        - run: blocks[i].step(in x)
    - sync: model
      no_sync: accumulate
    - all_reduce: in x, out echo
