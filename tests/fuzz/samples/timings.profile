format: 1
kernels: [{name: k, us: 5}, {name: k, grid: [2, 3], us: 6.5}]
collectives:
  - {kind: all_gather, ranks: 8, bytes: 300, us: 30}
  - {kind: all_gather, ranks: 8, bytes: 100, us: 15}
  - {kind: all_reduce, ranks: 2, bytes: 100, us: 90, communicator: row}
