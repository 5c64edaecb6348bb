#!/bin/bash
# ./dev bazel run //tools/benchmarks:schedule -- estimate|scaling
exec "$MEGAAOT_TOOLKIT/bin/python" tools/benchmarks/gpt_schedule.py "$@"
