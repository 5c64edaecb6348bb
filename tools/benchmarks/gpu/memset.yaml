# The cheapest graph to launch, and one that launches.c can also build by itself.
name: memset
buffers:
  parameter:
    x: f32[32]
graphs:
  step:
    - zero: x
