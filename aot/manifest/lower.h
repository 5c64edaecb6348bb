// From a manifest, one combination of its values and its compiled kernels, to a plan's nodes.
#ifndef AOT_MANIFEST_LOWER_H
#define AOT_MANIFEST_LOWER_H

#include "aot/manifest/unroll.h"
#include "aot/passes/marks.h"
#include "aot/passes/report.h"
#include "aot/prototype/prototype.h"

typedef struct {
    uint32_t module;
    const char *symbol;
    Prototype prototype;
    uint32_t shared; // the dynamic shared memory that its compiler chose
} CompiledKernel;

// A kernel's entry and its options, with the values filled in.
Status kernel_entry(Pool *pool, const KernelSpec *kernel, const Field *fields, const char **entry);
Status kernel_options(Pool *pool, const KernelSpec *kernel, const Field *fields,
                      const char ***options, size_t *count);

// What the passes need to know, and a plan doesn't say.
typedef struct {
    Accesses *accesses;         // for each graph
    Accesses *pieces;           // the same, as finely as its slices need
    NodeMark **marks;           // for each node of each graph
    double **flops;             // for each node of each graph
    PlacedGradients *gradients; // for each group
} Lowered;

// `plan` comes with its modules. It gets kernels, tensors and nodes, each launch checked against
// its machine code, but no edges, and no regions other than buckets and globals.
Status manifest_lower(Pool *pool, const Manifest *manifest, const Unrolled *program,
                      const Identity *identity, const CompiledKernel *kernels, Plan *plan,
                      Lowered *lowered);

#endif
