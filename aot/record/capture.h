// From live CUDA graphs to a plan's modules, kernels and graphs.
#ifndef AOT_RECORD_CAPTURE_H
#define AOT_RECORD_CAPTURE_H

#include "aot/record/reader.h"
#include "base/digest_map.h"
#include "bundle/cubin.h"
#include "runtime/device.h"

typedef struct {
    CUmodule handle;
    Cubin cubin;
} LiveModule;

// Fill in the first three members, and zero the rest.
typedef struct {
    Pool *pool;
    const Device *device;
    Plan *plan;

    Reader reader;
    LiveModule *modules;  // for each of the plan's
    CubinKernel *details; // for each of the plan's kernels
    DigestMap kernel_of_function;
} Capture;

// Regions are known only at the end. Until then an Address has no kind, and holds the pointer
// itself.
#define LIVE_ADDRESS(pointer) ((Address){ADDRESS_NULL, 0, (uint64_t)(pointer)})

// Appends a graph to the plan.
Status capture_graph(Capture *capture, const char *name, CUgraph live);
// Reads one kernel node, adding its kernel and module to the plan if they are new.
Status capture_launch(Capture *capture, CUgraphNode node, Launch *launch);

// STATUS_INVALID, with advice, if the node is one of NCCL's kernels.
Status capture_refuse_nccl(const Capture *capture, CUgraphNode node);

// For keying a DigestMap by a handle.
Digest digest_of_handle(const void *handle);

#endif
