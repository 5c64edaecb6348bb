// A manifest's `globals`: __device__ and __constant__ variables, as tensors.
#ifndef AOT_MANIFEST_GLOBALS_H
#define AOT_MANIFEST_GLOBALS_H

#include "aot/manifest/lowering.h"
#include "aot/manifest/scope.h"

// `shape` is the scalar with its type and shape.
Status global_read(const Scope *scope, Member member, const GlobalSpec **global,
                   const Item **shape);
// Gives each its region, and adds its values to the plan's constants.
Status globals_lower(Lowering *lowering);

#endif
