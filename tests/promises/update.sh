#!/bin/sh
# Adds what the product now has to promises.txt. Bazel starts it in the tree of files.
exec "$MEGAAOT_TOOLKIT/bin/python" -B -m tests.promises.surface
