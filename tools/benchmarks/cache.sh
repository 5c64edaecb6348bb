#!/bin/bash
# ./dev bazel run //tools/benchmarks:cache [-- BUNDLES]
# Needs 2 GB in TMPDIR. docs/results.md has the method and the figures.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset MEGAAOT_SHARED MEGAAOT_TRUSTED_KEYS MEGAAOT_EVENTS MEGAAOT_CACHE_SIZE
export MEGAAOT_CACHE=$work/built
for name in small large; do
    tools/command/megaaot build "tools/benchmarks/$name.yaml" --lock "$work/$name.lock" >&2
done
tools/benchmarks/cache_timings "$work" "${1:-100000}"
