// Refuses programs that would build and run, but train wrongly. These mistakes show only in a view
// of all the graphs, so call both after declarations_bind and sync_place.
#ifndef AOT_MANIFEST_LOWER_GRADIENT_CHECKS_H
#define AOT_MANIFEST_LOWER_GRADIENT_CHECKS_H

#include "aot/manifest/lower/lowering.h"

Status sync_check(const Lowering *lowering, const PlacedGradients *groups);
Status zeroing_check(const Lowering *lowering);

#endif
