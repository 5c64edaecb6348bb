name: triton
dims: {size: 64}
kernels:
  softmax:
    source: rows.py
    signature: "*fp32:16, *fp32:16, i32"
    defines: {BLOCK: 256}
    options: [--num-warps=8]
  square:
    source: rows.py
    signature: "*fp32:16, *fp32:16, fp32"
    defines: {SIZE: size}
buffers:
  input:
    x: f32[size, size]
  output:
    chances: f32[16, 250]
    squared: f32[size, size]
graphs:
  step:
    - launch: softmax(in x, out chances, i32 250)
      grid: 16
      block: 256
    - launch: square(in x, out squared, f32 0.5)
      grid: 1
      block: 128
