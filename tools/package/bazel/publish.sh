#!/bin/bash
# `bazel run NAME.publish`: publish.sh COMMAND LOCK SHARED OPTIONS..., where the options are those
# of `megaaot cache push`.
set -euo pipefail
command=$PWD/$1 lock=$PWD/$2 built=$PWD/$3
shift 3
cache=$(mktemp -d)
trap 'rm -rf "$cache"' EXIT
cd "${BUILD_WORKING_DIRECTORY:-.}"
# What Bazel built has no signature yet.
unset MEGAAOT_TRUSTED_KEYS
"$command" fetch "$lock" --cache "$cache" --shared "$built" >/dev/null
"$command" cache push "$lock" --cache "$cache" "$@"
