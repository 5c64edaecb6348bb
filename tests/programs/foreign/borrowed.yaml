name: borrowed
kernels:
  running_sum: {source: borrowed.cu}
  warp_maxima: {source: borrowed.cu}
buffers:
  input:
    x: f32[256]
  output:
    sums: f32[256]
    maxima: f32[8]
graphs:
  step:
    - {launch: "running_sum(in x, out sums)", grid: 1, block: 256}
    - {launch: "warp_maxima(in x, out maxima)", grid: 1, block: 256}
