#!/bin/bash
# Compiles the C sources, and has cycles.py look for cycles among them. Tests count by their
# includes alone, because many of them define the C library's functions or the driver's.
set -euo pipefail
source tools/dev/files.sh
quiet=(--noshow_progress "--ui_event_filters=-info")
mapfile -t files < <(c_files)
mapfile -t targets < <(bazel query "${quiet[@]}" 'kind("cc_(library|binary)", //... - //tests/...)')
bazel build "${quiet[@]}" --show_result=0 --output_groups=compilation_outputs "${targets[@]}"
bazel aquery "${quiet[@]}" --output=jsonproto "mnemonic(CppCompile, set(${targets[*]}))" |
    python tests/layout/cycles.py "${files[@]}"
