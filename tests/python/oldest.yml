# What `./dev test` installs into .env.oldest: the oldest Python and PyTorch that megaaot claims.
channels: [conda-forge]
dependencies:
  - python=3.10
  - pytorch=2.9=cpu_generic*
  - numpy
  - pytest
  - safetensors
