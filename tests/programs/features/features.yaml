# What the regression example leaves out: several graphs and targets, parallel branches, every type
# of value, shared memory and module variables.
name: features
arch: [sm_80, sm_86, sm_90, sm_90a, sm_100, sm_120]

dims:
  length: 16384

config:
  flag: true
  scale: 2.5
  precision: __half
  repeats: 3

kernels:
  values: &features
    source: features.cu
    defines: {SCALE: scale * repeats}
  reverse: *features
  round:
    <<: *features
    entry: round_to<{precision}>
  count: {source: counter.cu}
  report: {source: counter.cu}

buffers:
  input:
    numbers: f32[length]
  output:
    seen: f64[8]
    reversed: f32[length]
    rounded: f32[32]
    total: i32[]

graphs:
  branches:
    - launch: values(out seen, bool flag, i8 -5, i64 -3_000_000_000, u16 65535, f32 0.25, f64 1e-300, u32 0xffffffff)
      grid: 1
      block: 1
    - launch: reverse(in numbers, out reversed, i32 length)
      grid: 1
      block: 256
      shared: 4 * length
    - launch: round(in numbers, out rounded)
      grid: 1
      block: 32
  counting:
    - {launch: count(), grid: 1, block: 1}
    - {launch: report(out total), grid: 1, block: 1}
