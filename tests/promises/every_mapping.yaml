# One of each kind of mapping, so that manifest_keys.c learns the keys of all. It is never built.
name: every_mapping
kernels:
  k: {source: golden/layers.cu}
globals:
  g: {kernel: k, type: "i32[]", value: 0}
tensor_maps:
  map: {box: [8, 32]}
layers:
  layer:
    buffers:
      state:
        w: f32[4]
parts:
  part: layer
buffers:
  state:
    x: f32[4]
gradients:
  group:
    tensors: x
    hook: sum
    before:
      - {launch: k(inout bucket), grid: 1, block: 1}
schedule:
  profile: every_timing.yaml
graphs:
  step:
    - zero: x
    - sync: group
