// Reads a `matmul` step.
#ifndef AOT_MANIFEST_READ_MATMUL_H
#define AOT_MANIFEST_READ_MATMUL_H

#include "aot/manifest/read/scope.h"

#define MATMUL_KEYS                                                                                \
    "matmul", "scale", "add", "bias", "activation", "pre_activation", "bias_gradient"

// Adds the step to `graph`.
Status matmul_read(const Scope *scope, const Item *item, GraphSpec *graph);

#endif
