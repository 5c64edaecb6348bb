// From a manifest and one combination of its values to flat lists of tensors and steps: parts are
// made, conditions decided, repeats and routines written out, and slices worked out. It needs no
// machine code, so its mistakes are found before anything is compiled.
#ifndef AOT_MANIFEST_UNROLL_H
#define AOT_MANIFEST_UNROLL_H

#include "aot/manifest/manifest.h"

// Tensors and graphs are in order of name.
typedef struct {
    Tensor *tensors;          // with no region
    const TensorSpec **specs; // for each
    size_t tensor_count;
    GradientSpec *gradients;
    size_t gradient_count;
    GraphSpec compression;
    GraphSpec *graphs;
    size_t graph_count;
    size_t size; // what unrolled_grow has counted
} Unrolled;

Status manifest_unroll(Pool *pool, const Manifest *manifest, const Field *fields,
                       Unrolled *program);

// Adds the routine that the step is in to a mistake. Returns `status`.
Status step_explain(const Step *step, Status status);

#endif
