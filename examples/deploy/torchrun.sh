#!/bin/bash
# Starts one node's ranks from bundles that were built or recorded beforehand. Run it on each node:
#
#   export MEGAAOT_SHARED=/projects/megaaot
#   NODES=4 NODE=0 MASTER_ADDR=node0 torchrun.sh job.lock train.py --steps 1000
set -euo pipefail
lock=${1:?name the lock file, and then the trainer}
shift

# A miss ends the job here, before any rank has taken a GPU.
megaaot fetch "$lock"

export MEGAAOT_ON_MISS=error MEGAAOT_EVENTS=${MEGAAOT_EVENTS:-events.%r.jsonl}
exec torchrun --nnodes "${NODES:-1}" --node-rank "${NODE:-0}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" "$@"
