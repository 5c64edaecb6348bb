#!/bin/bash
# ./dev test-install [PYTEST ARGS]. These tests run Bazel and pip, so they can't run under Bazel.
set -euo pipefail
work=$(mktemp -d)
trap 'chmod -R u+w "$work" && rm -rf "$work"' EXIT
python -B -m pytest -q -ra -p no:cacheprovider --basetemp="$work/pytest" tests/install "$@"
