// Captures a block's collectives into its CUDA graph, so that lanes overlap and can't deadlock.
//
// NCCL's kernels hold their place on the GPU while they wait for their peers. If two ranks started
// two of them in different orders, each could keep out the one that the other waits for. So every
// rank starts them in the plan's order: an edge lets a kernel start only once all the thread blocks
// of the one before it have started. docs/guide/groups.md has the whole argument.
#pragma once

#include "runtime/nodes.h"

// Adds those that call NCCL to `built`, which must still be empty. One becomes several nodes,
// so edges lead to the `entries[i]` of the block's node i, and from its `exits[i]`. All ranks do
// this together.
Status collectives_add(Pool *pool, const Linkage *linkage, const Graph *graph, const Block *block,
                       CUgraph built, CUgraphNode *entries, CUgraphNode *exits);
