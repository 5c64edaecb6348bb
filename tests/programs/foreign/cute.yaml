name: cute
kernels:
  multiply:
    source: cute.cu
    include: cutlass/include
    options: [-default-device]
buffers:
  input:
    a: f16[16, 16]
    b: f16[8, 16]
  output:
    c: f32[16, 8]
graphs:
  step:
    - {launch: "multiply(in a, in b, out c)", grid: 1, block: 32}
