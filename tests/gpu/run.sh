#!/bin/bash
# Runs a pack of GPU tests. It needs python3 with pytest, NumPy and scikit-learn.
#   run                 all the tests: side by side, if pytest-xdist is installed
#   run PYTEST ARGS     those that are chosen. Tests fail here, rather than skip, if there is no GPU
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
pytest=(python3 -m pytest -q -p no:cacheprovider --rootdir=.)
if (($#)) || ! python3 -c 'import xdist' 2>/dev/null; then
    "${pytest[@]}" -rsP tests/gpu "$@" || status=1
    exit "$status"
fi

work=$(mktemp -d) || exit
trap 'rm -rf "$work"' EXIT
# Most of a test's time would go on importing PyTorch, if that was installed with no bytecode.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-$work/bytecode} OMP_NUM_THREADS=1

# group NAME WORKERS_FOR_16_CORES PYTEST ARGS: runs in the background, and names each line.
group() {
    local workers=$(($2 * $(nproc) / 16))
    {
        "${pytest[@]}" -rsfE --basetemp="$work/$1" -n $((workers > 1 ? workers : 1)) \
            --dist=loadgroup "${@:3}" 2>&1 | sed -u "s/^/$1: /" || touch "$work/failed"
    } &
}

# Tests with the fixture `adapter` have workers of their own, since it must be imported before any
# GPU work. The frameworks' are apart again: their imports slow down every collection of garbage.
frameworks=(tests/gpu/{trainer,lightning}_test.py)
group adapter 12 -m adapter tests/gpu "${frameworks[@]/#/--ignore=}"
group frameworks 7 "${frameworks[@]}"
group plain 6 -m 'not (adapter or ranks or alone)' tests/gpu
wait
# A rank spins while it waits for its peers, which slows all else on the GPU many times over.
group ranks 16 -m ranks tests/gpu
wait
group alone 0 -m alone tests/gpu
wait
[[ ! -e $work/failed ]] || status=1
exit "$status"
