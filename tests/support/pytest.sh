#!/bin/sh
# Runs pytest in a Bazel test's tree of files.
exec "${TEST_PYTHON:-$MEGAAOT_TOOLKIT/bin/python}" -B -m pytest -q -ra -p no:cacheprovider \
    --rootdir=. --basetemp="$TEST_TMPDIR/pytest" --junitxml="$XML_OUTPUT_FILE" \
    -k "${TESTBRIDGE_TEST_ONLY:-}" "$@"
