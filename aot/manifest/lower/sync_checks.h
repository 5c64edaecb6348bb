// Refuses the uses of gradients that would build, run, and leave each rank training by itself.
#ifndef AOT_MANIFEST_LOWER_SYNC_CHECKS_H
#define AOT_MANIFEST_LOWER_SYNC_CHECKS_H

#include "aot/manifest/lower/lowering.h"

// For the mistakes that take all the graphs, the buckets or the machine code to see.
Status sync_check(const Lowering *lowering, const PlacedGradients *groups);

#endif
