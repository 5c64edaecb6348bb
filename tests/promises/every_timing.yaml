format: 1
kernels:
  - {name: k, us: 1}
collectives:
  - {kind: all_reduce, ranks: 2, bytes: 16, us: 1}
