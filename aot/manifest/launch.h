// A manifest's `launch` step: reading one, and making its node.
#ifndef AOT_MANIFEST_LAUNCH_H
#define AOT_MANIFEST_LAUNCH_H

#include "aot/manifest/lowering.h"
#include "aot/manifest/scope.h"

#define LAUNCH_KEYS                                                                                \
    "launch", "grid", "block", "shared", "flops", "cluster", "cooperative", "programmatic"

Status launch_read(const Scope *scope, const Item *item, GraphSpec *graph);
Status launch_lower(const Lowering *lowering, const Step *step, Launch *launch, double *flops,
                    NodeMark *mark);
// Fails unless the target is sm_90 or later.
Status launch_needs_hopper(const Lowering *lowering, Place place, const char *what);

#endif
