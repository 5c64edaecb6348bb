#!/bin/bash
# ./dev package DIR: the tree, and a wheel that holds it and the Python package.
set -euo pipefail
source tools/package/tree.sh
out=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bazel build "${tree_build[@]}"
make_tree bazel-bin "$work/tree"
MEGAAOT_TREE=$work/tree python -m hatchling build -t wheel -d "$work" 2>"$work/log" ||
    { cat "$work/log" >&2; exit 1; }
wheel=$(echo "$work"/*.whl)
install_tree "$work/tree" "$out"
install -m 644 -t "$out" "$wheel"
echo "Put $out/bin on PATH, or pip install $out/$(basename "$wheel")"
