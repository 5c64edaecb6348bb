// Makes the node of a `matmul` step: folds each tensor into a batch of matrices, and checks that
// the shapes and types fit.
#ifndef AOT_MANIFEST_LOWER_MATMUL_H
#define AOT_MANIFEST_LOWER_MATMUL_H

#include "aot/manifest/lower/lowering.h"

Status matmul_lower(const Lowering *lowering, const Step *step, Node *node, double *flops);

#endif
