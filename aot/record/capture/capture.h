// Copies a live CUDA graph into a plan: its nodes, in a plan's order, and its edges.
#pragma once

#include "aot/record/capture/kernel_node.h"

// Appends a graph to the plan. Its addresses are live ones until regions_resolve has run.
Status capture_graph(Capture *capture, const char *name, CUgraph live);
