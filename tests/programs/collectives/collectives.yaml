# Every collective, two communicators, every hook, an unused gradient and a no-sync graph. Each
# rank has its own x. The length is odd, so buckets have gaps and compression has a tail.
name: collectives

dims:
  world_size: [2, 4]
  length: 1027

kernels:
  scale: {source: collectives.cu}
  add: {source: collectives.cu}
  pack: {source: collectives.cu}
  unpack: {source: collectives.cu}
  clamp: {source: collectives.cu}

buffers:
  input:
    x: f32[world_size, length]
    gain: f32[]
  state:
    total: f32[length]
  output:
    largest: f32[world_size, length]
    gathered: f32[world_size, length]
    second: f32[world_size, length]
    mean_a: f32[length]
    mean_b: f32[length]
    mean_c: f32[length]
    summed: f32[length]
    short_a: f32[length]
    short_b: f32[length]
    custom_a: f32[length]
    custom_b: f32[length]
    update: f32[length]
  scratch:
    doubled: f32[world_size, length]
    piece: f32[length]
    tripled: f32[length]
    unused: f32[length]

gradients:
  averaged:
    tensors: mean_a, mean_b, mean_c, unused
    bucket_bytes: 9 * length
  added:
    tensors: summed
    hook: sum
    communicator: other
  compressed:
    tensors: short_a, short_b
    hook: bf16
  hooked:
    tensors: custom_a, custom_b
    bucket_bytes: 1
    hook: sum
    wire: f16
    before:
      - launch: clamp(inout bucket, f32 4, i32 bucket_length)
        <<: &whole_bucket {grid: "ceil_div(bucket_length, 256)", block: 256}
      - {launch: "pack(in bucket, out wire, in gain, i32 bucket_length)", <<: *whole_bucket}
    after:
      - {launch: "unpack(in wire, out bucket, in gain, i32 bucket_length)", <<: *whole_bucket}
  accumulated:
    tensors: total

graphs:
  adding:
    - &adding
      launch: add(in x, inout total, f32 1, i32 length)
      <<: &row {grid: "ceil_div(length, 256)", block: 256}
    - sync: accumulated
      no_sync: accumulate

  step:
    - *adding
    - sync: accumulated
    - {launch: "scale(in total, out update, f32 1, i32 length)", <<: *row}
    - zero: total

    - launch: scale(in x, out doubled, f32 2, i32 world_size * length)
      grid: ceil_div(world_size * length, 256)
      block: 256
    - reduce_scatter: in doubled, out piece
    - {launch: "scale(in piece, out tripled, f32 3, i32 length)", <<: *row}
    - all_gather: in tripled, out gathered
    - all_reduce: in x, out largest
      reduction: max
      communicator: other
    - broadcast: in x, out second
      root: 1
      communicator: other

    - {launch: "scale(in x, out mean_c, f32 3, i32 length)", <<: *row}
    - {launch: "scale(in x, out short_a, f32 1.001, i32 length)", <<: *row}
    - {launch: "scale(in x, out mean_b, f32 2, i32 length)", <<: *row}
    - {launch: "scale(in x, out custom_a, f32 1, i32 length)", <<: *row}
    - {launch: "scale(in x, out summed, f32 5, i32 length)", <<: *row}
    - {launch: "scale(in x, out mean_a, f32 1, i32 length)", <<: *row}
    - {launch: "scale(in x, out custom_b, f32 -2, i32 length)", <<: *row}
    - {launch: "scale(in x, out short_b, f32 -4, i32 length)", <<: *row}
    - sync: averaged, added, compressed, hooked
    - {launch: "add(in unused, inout update, f32 1, i32 length)", <<: *row}
    - {launch: "add(in mean_b, inout update, f32 100, i32 length)", <<: *row}
