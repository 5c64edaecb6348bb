// Reads a `launch` step.
#ifndef AOT_MANIFEST_READ_LAUNCH_H
#define AOT_MANIFEST_READ_LAUNCH_H

#include "aot/manifest/read/scope.h"

#define LAUNCH_KEYS                                                                                \
    "launch", "grid", "block", "shared", "flops", "cluster", "cooperative", "programmatic"

// Adds the step to `graph`.
Status launch_read(const Scope *scope, const Item *item, GraphSpec *graph);

#endif
