# The smallest bundle, where the cost of finding it counts for most.
name: small
dims:
  id: 0
kernels:
  scale:
    source: kernels.cu
buffers:
  parameter:
    x: f32[32]
graphs:
  step:
    - launch: scale(inout x)
      grid: 1
      block: 32
