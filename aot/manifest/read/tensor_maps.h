// Reads a manifest's `tensor_maps`, which say how TMA cuts a tensor into boxes.
#ifndef AOT_MANIFEST_READ_TENSOR_MAPS_H
#define AOT_MANIFEST_READ_TENSOR_MAPS_H

#include "aot/manifest/read/scope.h"

Status tensor_maps_read(const Scope *scope, const Item *root);

#endif
