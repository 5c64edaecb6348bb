// The readers of a manifest's sections, in the order that read.c calls them. Each takes the file's
// root, fills in its part of the scope's manifest, and has a file of its own.
#pragma once

#include "aot/manifest/read/scope.h"

Status mesh_read(const Scope *scope, const Item *root);
Status kernels_read(const Scope *scope, const Item *root);
Status tensor_maps_read(const Scope *scope, const Item *root);
// Leaves the routines' steps to graphs_read, since they can name what is read in between.
Status layers_read(const Scope *scope, const Item *root);
Status gradients_read(const Scope *scope, const Item *root);
Status graphs_read(const Scope *scope, const Item *root);
// Fails if no step syncs some group of gradients.
Status gradients_check_synced(const Manifest *manifest);
Status schedule_read(const Scope *scope, const Item *root);
