#!/bin/bash
# ./dev lint: every check runs, so that one pass shows all that is wrong.
set -uo pipefail
source tools/dev/files.sh
failed=()
c_files | xargs clang-format --dry-run --Werror || failed+=(clang-format)
bazel_files | xargs buildifier --mode=check --lint=warn \
    --warnings=-native-cc-library,-native-cc-binary,-native-cc-test,-native-sh-test,-native-sh-binary,-native-cc-info ||
    failed+=(buildifier)
shell_files | xargs shellcheck --external-sources || failed+=(shellcheck)
ruff format --quiet --check . || failed+=("ruff format")
ruff check --quiet . || failed+=(ruff)
python_source | xargs mypy --no-error-summary || failed+=(mypy)
PYTHONPATH=python lint-imports --no-cache --no-logo || failed+=(import-linter)
bazel build --keep_going --noshow_progress --show_result=0 --config=tidy //... || failed+=(clang-tidy)
tests/layout/cycles.sh || failed+=("the check for cycles")
{ c_files && python_source; } | xargs python tests/docs/links.py || failed+=("the check of links")
if [ ${#failed[@]} -gt 0 ]; then
    echo "lint: ${failed[*]} failed; ./dev format mends the layout" >&2
    exit 1
fi
echo "lint: clean"
