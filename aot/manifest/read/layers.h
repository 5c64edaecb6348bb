// Reads what a manifest and its `layers` declare: tensors, globals, parts, and what routines take.
#ifndef AOT_MANIFEST_READ_LAYERS_H
#define AOT_MANIFEST_READ_LAYERS_H

#include "aot/manifest/read/scope.h"

// Leaves the routines' steps to graphs_read, since they can name what is read later.
Status layers_read(const Scope *scope, const Item *root);

#endif
