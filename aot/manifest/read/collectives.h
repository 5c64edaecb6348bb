// Reads the steps `all_reduce`, `reduce_scatter`, `all_gather` and `broadcast`.
#ifndef AOT_MANIFEST_READ_COLLECTIVES_H
#define AOT_MANIFEST_READ_COLLECTIVES_H

#include "aot/manifest/read/scope.h"

// The mapping's `communicator`, or the world.
Status communicator_read(const Manifest *manifest, const Item *mapping, const char **name);
// Adds the step, which is a mapping with a collective's name among its keys, to `graph`.
Status collective_read(const Scope *scope, const Item *item, GraphSpec *graph);

#endif
