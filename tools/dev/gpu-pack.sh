#!/bin/bash
# ./dev gpu-pack DIR: the GPU tests, with the programs and the bundles that they need, built here.
set -euo pipefail
out=$1
if [ -n "$(ls -A "$out" 2>/dev/null)" ] && [ ! -e "$out/tests/gpu/run.sh" ]; then
    echo "dev: $out holds something other than a pack; name another directory" >&2
    exit 2
fi
bazel build --noshow_progress --show_result=0 //tests/gpu:pack
rm -rf "$out"
mkdir -p "$out/lib"
cp -rL --no-preserve=ownership bazel-bin/tests/gpu/pack.runfiles/megaaot/. "$out"
chmod -R u+w "$out"
mv "$out/tests/gpu/pack" "$out/run"
# GoogleTest needs a newer C++ library than most machines have.
ldd "$out/tests/gpu/kernels_test" | awk -v prefix="$MEGAAOT_PREFIX" 'index($3, prefix) == 1 {print $3}' |
    xargs cp -L -t "$out/lib"
"$(gcc -dumpmachine)-strip" "$out"/lib/*
echo "Copy $out to a machine with a GPU, and run $(basename "$out")/run there."
