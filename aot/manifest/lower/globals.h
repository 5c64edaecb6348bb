// Binds a manifest's `globals` to the __device__ and __constant__ variables of its modules.
#ifndef AOT_MANIFEST_LOWER_GLOBALS_H
#define AOT_MANIFEST_LOWER_GLOBALS_H

#include "aot/manifest/lower/lowering.h"

// Gives each its region, and adds its values to the plan's constants.
Status globals_lower(Lowering *lowering);

#endif
