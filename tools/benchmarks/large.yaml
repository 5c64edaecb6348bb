# One large module, of which the benchmark makes a 10 MB bundle.
name: large
dims:
  id: 0
kernels:
  scale:
    source: kernels.cu
    defines:
      FAMILY: 1
buffers:
  parameter:
    x: f32[32]
graphs:
  step:
    - launch: scale(inout x)
      grid: 1
      block: 32
