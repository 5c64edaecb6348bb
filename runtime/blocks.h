// The graph modes, and the runs of nodes that each launches a graph in.
#pragma once

#include "bundle/plan.h"

typedef enum { GRAPHS_WHOLE, GRAPHS_BLOCK, GRAPHS_OFF, GRAPHS_COUNT } GraphMode;

// It ends with NULL.
extern const char *const graph_mode_names[GRAPHS_COUNT + 1];

// Blocks that hold each of the graph's nodes once, in order. Those that the plan doesn't have are
// named "". Every edge leads to a later node, so running them one after another keeps every order
// that the edges ask for, and with it the lifetimes that scratch was packed by.
Status blocks_cover(Pool *pool, const Plan *plan, const Graph *graph, GraphMode mode,
                    Block **blocks, size_t *count);

// Such blocks that end at the graph's stops, and at these counts of its nodes. None is empty.
Status blocks_split(Pool *pool, const Graph *graph, const uint32_t *positions,
                    size_t position_count, Block **blocks, size_t *count);

// The index of the first edge that leads to this node or a later one.
size_t first_edge_to(const Graph *graph, size_t node);
