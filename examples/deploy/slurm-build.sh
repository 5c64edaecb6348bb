#!/bin/bash
# Builds a manifest's bundles on nodes with no GPU. The second job compiles nothing: it adds the
# bundles' digests to the lock file.
#
#   export MEGAAOT_SHARED=/projects/megaaot
#   array=$(sbatch --parsable --array=0-3 slurm-build.sh regression.yaml)
#   sbatch --dependency=afterok:"$array" slurm-build.sh regression.yaml
#
#SBATCH --job-name=megaaot-build
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
set -euo pipefail
: "${MEGAAOT_SHARED:?name the shared cache}"
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    set -- "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
fi
exec megaaot build "$@"
