// Makes the node of a `launch` step, and checks it against the kernel's machine code.
#ifndef AOT_MANIFEST_LOWER_LAUNCH_H
#define AOT_MANIFEST_LOWER_LAUNCH_H

#include "aot/manifest/lower/lowering.h"
#include "aot/passes/marks.h"

Status launch_lower(const Lowering *lowering, const Step *step, Launch *launch, double *flops,
                    NodeMark *mark);

#endif
