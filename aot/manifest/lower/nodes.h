// One function for each kind of step, which checks the step and makes its node. lower.c chooses
// among them. `flops` gets the step's arithmetic, for the estimate of its time.
#ifndef AOT_MANIFEST_LOWER_NODES_H
#define AOT_MANIFEST_LOWER_NODES_H

#include "aot/manifest/lower/lowering.h"
#include "aot/passes/marks.h"

Status zero_lower(const Lowering *lowering, const Step *step, Node *node);
Status copy_lower(const Lowering *lowering, const Step *step, Node *node);
Status collective_lower(const Lowering *lowering, const Step *step, Node *node);
Status matmul_lower(const Lowering *lowering, const Step *step, Node *node, double *flops);
Status launch_lower(const Lowering *lowering, const Step *step, Launch *launch, double *flops,
                    NodeMark *mark);

#endif
