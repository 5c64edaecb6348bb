// Checks a tensor that is passed through a tensor map against TMA's rules. The loader encodes the
// map.
#ifndef AOT_MANIFEST_LOWER_TENSOR_MAPS_H
#define AOT_MANIFEST_LOWER_TENSOR_MAPS_H

#include "aot/manifest/lower/lowering.h"

// Adds the argument's map to the plan, as its last.
Status tensor_map_lower(const Lowering *lowering, const Argument *argument, Address address);

#endif
