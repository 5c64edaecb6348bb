# The regression example on any number of ranks. Each takes its own batch, and all end every step
# with the same weights: those of one rank with all the batches together.
name: parallel

dims:
  batch: [448, 896, 1792]   # on each rank; the number of ranks is not in the key
  features: 64
  classes: 10

config:
  weight_decay: 0.0001

kernels:
  forward:
    source: regression.cu
    entry: forward<{features}, {classes}>
  weight_gradient:
    source: regression.cu
    entry: weight_gradient<{features}, {classes}>
  sgd:
    source: sgd.cu
    defines:
      COUNT: classes * features

buffers:
  input:
    x: f32[batch, features]
    labels: i32[batch]
    rate: f32[1]
  parameter:
    w: f32[classes, features]
  output:
    loss: f32[1]
  scratch:
    dlogits: f32[batch, classes]
    dw: f32[classes, features]

gradients:
  model:
    tensors: dw             # averaged, in buckets of up to 25 MiB

graphs:
  start:                    # once, unless the ranks already have the same weights
    - broadcast: inout w
  step:
    - zero: loss
    - launch: forward(in x, in labels, in w, out dlogits, inout loss, i32 batch)
      grid: batch
      block: 32
    - launch: weight_gradient(in x, in dlogits, out dw, i32 batch)
      grid: features, classes
      block: 32
    - sync: model           # the end of the backward
    - launch: sgd(inout w, in dw, in rate, f32 weight_decay)
      grid: ceil_div(classes * features, 256)
      block: 256
    - all_reduce: inout loss
      reduction: average
