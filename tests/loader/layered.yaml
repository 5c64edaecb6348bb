# Steps before, between and after layers, a layer within a layer, and collectives and programmatic
# edges both within a block and across two.
name: layered

dims: {depth: 2}

kernels:
  shift: {source: layered.cu}

layers:
  linear:
    buffers:
      parameter:
        w: f32[8, 8]
    routines:
      forward(in x, out y):
        - matmul: y = x @ w^T
  stage:
    parts:
      inner: linear
    buffers:
      scratch:
        moved: f32[8, 8]
        twice: f32[8, 8]
    routines:
      forward(in x, out y):
        - {launch: "shift(in x, out moved, f32 1)", grid: 1, block: 64, programmatic: true}
        - {launch: "shift(in moved, out twice, f32 2)", grid: 1, block: 64, programmatic: true}
        - run: inner.forward(in twice, out y)

parts:
  stages: stage[depth]
  head: linear

buffers:
  input:
    x: f32[8, 8]
  state:
    stream: f32[depth + 1, 8, 8]
  output:
    y: f32[8, 8]
    total: f32[8, 8]

schedule: {enabled: false}

graphs:
  step:
    - zero: y
    - {launch: "shift(in x, out stream[0], f32 3)", grid: 1, block: 64}
    - repeat: depth
      as: i
      steps:
        - run: stages[i].forward(in stream[i], out stream[i + 1])
    - zero: stream[0, 2:5, 3:6]
    - all_reduce: in x, out total
    - run: head.forward(in stream[depth], out y)
    - copy: in total[0], out y[1]
  clear:
    - zero: stream
