# A graph of any length, in which each kernel waits for the one before.
name: chain
dims:
  nodes: [1000, 10000]
kernels:
  add:
    source: chain.cu
buffers:
  parameter:
    x: f32[32]
graphs:
  step:
    - repeat: nodes
      as: i
      steps:
        - launch: add(inout x, i32 i)
          grid: 1
          block: 32
