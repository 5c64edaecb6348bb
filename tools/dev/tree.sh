#!/bin/bash
# ./dev tree DIR: the tree alone. The checkout may be about to go, so Bazel leaves no server and
# no outputs behind.
set -euo pipefail
source tools/package/tree.sh
work=$(mktemp -d)
trap 'chmod -R u+w "$work" && rm -rf "$work"' EXIT
# The sandbox hides /tmp, where a borrowed toolchain may be.
bazel --batch --output_user_root="$work/bazel" build --symlink_prefix="$work/link-" \
    --sandbox_add_mount_pair="$MEGAAOT_PREFIX" "${tree_build[@]}"
make_tree "$work/link-bin" "$work/tree"
install_tree "$work/tree" "$1"
