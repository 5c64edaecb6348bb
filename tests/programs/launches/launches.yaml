# Each way to launch a kernel, in a bundle of its own, so that one that can't load fails alone.
name: launches

config:
  feature: [struct, globals, cluster, large_cluster, cooperative, programmatic, tma, slices]

derived:
  blocks: 4

kernels:
  line: &launches {source: launches.cu}
  rotate: *launches
  reverse: *launches
  lead: *launches
  follow: *launches
  fetch: *launches
  polynomial: {source: polynomial.cu}

globals:
  terms: {kernel: polynomial, symbol: coefficients, type: "f32[3]", value: [1, 0.5, blocks]}
  calls: {kernel: polynomial, type: "i32[]", value: 40}

tensor_maps:
  plain: {box: [8, 32]}
  swizzled: {box: [8, 32], swizzle: 128, promotion: 128, fill: nan}

buffers:
  input:
    x: f32[16, 64]
  output:
    y: f32[16, 64]
    flags: i32[2]
  scratch:
    between: f32[16, 64]

graphs:
  step:
    - if: feature == 'struct'
      launch: line(i8 100, {bool true, in x[1], {i8 -1, f64 0.5, i16 1000}, null, out y[2], i32 60}, f32 0.25)
      grid: 1
      block: 64
    - if: feature == 'globals'
      steps:
        - {launch: "polynomial(in x[0], out y[0])", grid: 1, block: 64}
        - copy: in x[0, 5:8], out terms
        - {launch: "polynomial(in x[0], out y[1])", grid: 1, block: 64}
        - copy: in calls, out flags[0]
    - if: feature == 'cluster'
      launch: rotate(in x, out y)
      grid: 16
      block: 64
      cluster: blocks
      shared: 96 * 1024
    - if: feature == 'large_cluster'
      launch: rotate(in x, out y)
      grid: 16
      block: 64
      cluster: 16
      shared: 96 * 1024
    - if: feature == 'cooperative'
      launch: reverse(in x, out between, out y)
      grid: 16
      block: 64
      cooperative: true
    - if: feature == 'programmatic'
      steps:
        - {launch: "lead(in x[0], out between[0], inout flags)", grid: 1, block: 64}
        - {launch: "follow(in between[0], out y[0], inout flags)", grid: 1, block: 64, programmatic: true}
    - if: feature == 'tma'
      steps:
        - {launch: "fetch(i32 2, in x[1:, 8:48] as plain, i32 16, out y[0:4])", grid: 1, block: 256}
        - {launch: "fetch(i32 12, in x as swizzled, i32 32, out y[4:8])", grid: 1, block: 256}
    - if: feature == 'slices'
      steps:
        - repeat: 16
          as: i
          steps:
            - copy: in x[i], out y[15 - i]
        - zero: y[2:5, 3:9], y[7]
        - copy: in x[:8, 10:18], out y[9]
        - copy: in x[:3, 1], out y[12:15, 63]
