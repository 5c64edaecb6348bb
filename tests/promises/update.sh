#!/bin/sh
# Writes the Python binding's declarations again, and adds what the product now has to promises.txt.
# Bazel starts it in the tree of files.
set -e
declarations=$("$MEGAAOT_TOOLKIT/bin/python" python/declare.py "$MEGAAOT_TOOLKIT/bin/gcc")
printf '%s\n' "$declarations" >"$BUILD_WORKSPACE_DIRECTORY/python/megaaot/_native/declarations.py"
exec "$MEGAAOT_TOOLKIT/bin/python" -B -m tests.promises.surface
