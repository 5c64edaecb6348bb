// What the parts of lowering share.
#ifndef AOT_MANIFEST_LOWERING_H
#define AOT_MANIFEST_LOWERING_H

#include "aot/manifest/contract.h"
#include "aot/manifest/lower.h"
#include "bundle/cubin.h"

typedef struct {
    uint32_t tensor, module;
    bool is_constant;
} PlacedGlobal;

typedef struct {
    Pool *pool;
    const Manifest *manifest;
    const Unrolled *program;
    Target target;
    const CompiledKernel *kernels;
    Cubin *cubins;
    CubinKernel *details;
    const Contract **contracts; // for each kernel; NULL unless it is built in
    PlacedGlobal *globals;
    size_t global_count;
    Plan *plan;
    // Of the step at hand.
    Pool *step_pool; // freed after it
    const Field *fields;
    const PlacedBucket *bucket; // or NULL
} Lowering;

Address lowering_address(const Lowering *lowering, const Argument *argument);
// The type that a tensor is passed as: its own, or that of its cast.
Type lowering_type(const Lowering *lowering, const Argument *argument);

#endif
