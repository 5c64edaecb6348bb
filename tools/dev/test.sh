#!/bin/bash
# ./dev test [BAZEL ARGS]: runs the tests, and ends with the count of their cases.
set -euo pipefail
targets=(//...)
for argument; do [[ $argument == //* ]] && targets=(); done
events=${MEGAAOT_TEST_EVENTS:-$MEGAAOT_PREFIX/test-events.json}
status=0
bazel test --keep_going --build_event_json_file="$events" "$@" "${targets[@]}" || status=$?
python tools/dev/count_tests.py "$events"
exit "$status"
