# Collectives on the groups of a mesh of 2 x 2. Each rank has its own x, and its own bundle, because
# the last all-to-all sends every rank one element more than its number.
name: mesh
dims:
  world_size: 4
  world_rank: [0, 1, 2, 3]
mesh:
  - data: world_size / 2
  - tensor: 2

buffers:
  input:
    x: f32[10]
  output:
    halved: f32[10]
    gathered: f32[4, 10]
    scattered: f32[5]
    swapped: f32[10]
    shifted: f32[10]
    opposite: f32[10]
    routed: f32[4, world_rank + 1]

graphs:
  step:
    - all_reduce: in x, out halved
      along: tensor
      reduction: premultiplied_sum
      factor: 0.5
    - all_gather: in x, out gathered
      along: tensor, data
    - reduce_scatter: in x, out scattered
      along: data
    - all_to_all: in x, out swapped
      along: data
    - send_receive: in x[0:3], in x[3:10], out shifted[0:3], out shifted[3:10]
      shifts: 1, -1, -1, 1
    - send_receive: in x, out opposite
      peers: 3 - world_rank, 3 - world_rank
    - all_to_all: in x, out routed
      send_counts: peer + 1
      receive_counts: world_rank + 1
