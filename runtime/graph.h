// Turns one of a plan's graphs, or a block of one, into a CUDA graph.
#pragma once

#include "runtime/nodes.h"

// Adds the block's nodes, and the edges among them, to `built`, which starts empty.
Status graph_build(const Linkage *linkage, const Graph *graph, const Block *block, CUgraph built);
