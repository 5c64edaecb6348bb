#!/bin/bash
# Runs a pack of GPU tests. It needs python3 with pytest, NumPy and scikit-learn.
#   run [PYTEST ARGS]   the tests, which fail here, rather than skip, if there is no GPU
#   run NAME.py [ARGS]  a benchmark from tests/gpu or tools/benchmarks/gpu
set -uo pipefail
cd "$(dirname "$0")" || exit
export MEGAAOT_TEST_NEEDS_GPU=1 PYTHONDONTWRITEBYTECODE=1
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
for folder in tests/gpu tools/benchmarks/gpu; do
    if [[ ${1:-} == *.py && -f $folder/$1 ]]; then exec python3 "$folder/$1" "${@:2}"; fi
done
status=0
LD_LIBRARY_PATH=$PWD/lib:${LD_LIBRARY_PATH:-} tests/gpu/kernels_test --gtest_brief=1 || status=1
python3 -m pytest -q -rsP -p no:cacheprovider --rootdir=. tests/gpu "$@" || status=1
exit "$status"
