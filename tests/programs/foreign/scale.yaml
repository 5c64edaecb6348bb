name: scale
kernels:
  scale:
    source: scale.ptx
buffers:
  input:
    x: f32[256]
  output:
    y: f32[256]
graphs:
  step:
    - {launch: "scale(in x, out y, f32 3)", grid: 1, block: 256}
