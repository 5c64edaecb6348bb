name: scale

dims:
  count: 1024

kernels:
  scale:
    source: scale.cu

buffers:
  parameter:
    x: bf16[count]

graphs:
  step:
    - launch: scale(inout x, f32 0.5, i32 count)
      grid: ceil_div(count, 256)
      block: 256
