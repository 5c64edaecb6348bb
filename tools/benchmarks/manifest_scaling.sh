#!/bin/bash
# ./dev bazel run //tools/benchmarks:manifest_scaling
exec "$MEGAAOT_TOOLKIT/bin/python" tools/benchmarks/manifest_scaling.py "$@"
