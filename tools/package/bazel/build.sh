#!/bin/bash
# One action of megaaot_bundle.
#
#   build.sh FILES COMMAND TOOLKIT SHARED LOCK|- COUNT PARTS... MANIFEST OPTIONS...
#
# FILES has two lines for each source: where it is, and where the manifest expects it. PARTS are the
# shared caches of COUNT shards.
set -euo pipefail
files=$1 command=$PWD/$2 toolkit=$PWD/$3 shared=$PWD/$4 lock=$5 count=$6
shift 6
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [ "$lock" = - ]; then lock=$work/lock; else lock=$PWD/$lock; fi

# With copies, generated files lie beside written ones, and what isn't listed is never found.
mkdir -p "$work/sources/main" "$shared"
while IFS= read -r path && IFS= read -r place; do
    install -D "$path" "$work/sources/main/$place"
done <"$files"
for part in "${@:1:count}"; do
    # An executor may leave out the directory of a shard that had no bundle.
    [ ! -d "$part/v1" ] || cp -RL --no-preserve=mode "$part/v1" "$shared"
done
shift "$count"

# With no PATH, ptxas comes from the toolkit or not at all.
cd "$work/sources/main"
env -i PATH=/nonexistent MEGAAOT_TOOLKIT="$toolkit" \
    "$command" build "$@" --cache "$work/cache" --shared "$shared" --lock "$lock" >/dev/null
