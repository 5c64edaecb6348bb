// Turns one of a plan's graphs into a CUDA graph.
#ifndef RUNTIME_GRAPH_H
#define RUNTIME_GRAPH_H

#include "bundle/cubin.h"
#include "runtime/matmuls.h"
#include "runtime/membership.h"
#include "runtime/memory.h"

// The driver's names for the plan's kinds.
extern const CUlaunchAttributeID launch_attribute_ids[LAUNCH_ATTRIBUTE_COUNT];
extern const CUgraphEdgeData edge_data[EDGE_KIND_COUNT];

// The live things that nodes refer to.
typedef struct {
    const Device *device;
    const Plan *plan;
    const CUfunction *functions; // for each of the plan's kernels
    const CubinKernel *details;  // likewise
    const Memory *memory;
    const Communicators *communicators;
    const Matmuls *matmuls;
} Linkage;

// Adds the nodes and edges to `built`, which starts empty.
Status graph_build(const Linkage *linkage, const Graph *graph, CUgraph built);

#endif
