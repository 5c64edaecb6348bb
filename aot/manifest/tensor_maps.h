// A manifest's `tensor_maps`: how TMA cuts a tensor into boxes. The loader encodes each use.
#ifndef AOT_MANIFEST_TENSOR_MAPS_H
#define AOT_MANIFEST_TENSOR_MAPS_H

#include "aot/manifest/manifest.h"

struct TensorMapSpec {
    const char *name;
    const Expression **box; // in the order of the tensor's axes
    size_t rank;
    const Expression *swizzle, *promotion; // in bytes; NULL stands for none
    uint32_t fill;
};

Status tensor_maps_read(Pool *pool, const Item *mapping, Manifest *manifest);
// Adds the argument's map to the plan, as its last.
Status tensor_map_lower(Pool *pool, const Argument *argument, Address address, const Field *fields,
                        Plan *plan);

#endif
