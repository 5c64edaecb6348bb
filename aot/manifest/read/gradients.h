// Reads a manifest's `gradients`: the groups that are reduced over the ranks, and their hooks.
#ifndef AOT_MANIFEST_READ_GRADIENTS_H
#define AOT_MANIFEST_READ_GRADIENTS_H

#include "aot/manifest/read/scope.h"

Status gradients_read(const Scope *scope, const Item *root);
// Fails if no step syncs some group. Call it once the steps have been read.
Status gradients_check_synced(const Manifest *manifest);

#endif
