#!/bin/bash
# ./dev format
set -euo pipefail
source tools/dev/files.sh
c_files | xargs clang-format -i
bazel_files | xargs buildifier
ruff format --quiet .
