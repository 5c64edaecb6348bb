# What `./dev test` installs into .env.python: the newest Python under which megaaot records.
channels: [conda-forge]
dependencies:
  - python=3.14
  - pytorch=2.10=cpu_generic*
  - numpy
  - pytest
  - safetensors
