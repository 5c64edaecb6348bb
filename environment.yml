# Everything that ./dev installs into .env. Editing this file makes ./dev install it afresh.
channels: [conda-forge]
dependencies:
  - bazel=7.7.1
  - gcc=14.3
  - gxx=14.3
  - sysroot_linux-64=2.28
  - cuda-version=13.0
  - cuda-nvrtc-dev
  - cuda-cudart-dev
  - cuda-driver-dev
  - cuda-cccl
  - cuda-crt-dev_linux-64
  - cuda-nvtx-dev    # only its headers
  - cuda-nvcc-tools  # ptxas
  # Linked in statically.
  - zstd-static=1.5.7
  - lz4-c-static=1.9.4
  - lz4-c=1.9.4       # for lz4.h
  - icu=78            # only macros from its headers
  - xxhash=0.8.3
  - yaml=0.2.5
  - lmdb=0.9.24       # newer builds ship no liblmdb.a
  - libsodium=1.0.18  # newer builds ship no libsodium.a
  # Packaging.
  - patchelf=0.19
  # The wheel, tests and linters. `./dev tree` installs nothing from this line on.
  - hatchling=1
  - gtest=1.17
  - python=3.12
  - cffi=2
  - numpy=2
  - pytest=9
  - pytorch=2.10=cpu_generic*
  - transformers=5.17
  - torchvision=0.25=cpu*
  - timm=1
  - clang=21         # for libFuzzer
  - compiler-rt=21
  - clang-format=21
  - clang-tools=21
  - buildifier=8
  - ruff=0.16
  - mypy=1.20
  - shellcheck=0.11
  - pip
  - pip: [import-linter==2.18, accelerate==1.15.0, lightning==2.6.6, peft==0.22.0]
