// A plan's nodes in the driver's terms, for a CUDA graph and for plain launches alike.
#pragma once

#include "bundle/cubin.h"
#include "runtime/collectives.h"
#include "runtime/matmuls.h"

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
    const Collectives *collectives;
    const Matmuls *matmuls;
} Linkage;

// It points into itself, so it can't be copied.
typedef struct {
    CUDA_KERNEL_NODE_PARAMS parameters;
    void *extra[5];
    size_t size;
} KernelCall;

// `arguments` has room for the launch's, and gets them relocated. The call points to it.
Status kernel_call_make(Pool *pool, const Linkage *linkage, const Launch *launch,
                        uint8_t *arguments, KernelCall *call);
CUlaunchAttribute launch_attribute_for_driver(const LaunchAttribute *attribute);
CUDA_MEMCPY3D copy_for_driver(const Memory *memory, const Copy *copy);
