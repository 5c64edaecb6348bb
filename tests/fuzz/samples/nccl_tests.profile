# Collective test starting: all_reduce_perf
# nThread 1 nGpus 2 minBytes 8 maxBytes 4096 step: 2(factor)
# The layout of nccl-tests' output, with made-up times.
# Using devices
#  Rank  0 Group  0 Pid   11 on   node device  0 [0x8d] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid   11 on   node device  1 [0x91] NVIDIA H100 80GB HBM3
#  size     count   type  redop  root   time   algbw   busbw #wrong   time   algbw   busbw #wrong
#   (B) (elements)                      (us)  (GB/s)  (GB/s)          (us)  (GB/s)  (GB/s)
   1024       256  float    sum    -1  10.50    0.10    0.10      0   9.00    0.11    0.11      0
   4096      1024  float    sum    -1     21    0.20    0.20    N/A   19.0    0.22    0.22    N/A
